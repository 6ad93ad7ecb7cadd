# The least that `vigil --host nomad://` needs. It lets its holder run any command as vigil's user, on any node.
namespace "default" {
  capabilities = ["list-jobs", "read-job", "submit-job", "alloc-exec", "alloc-node-exec"]

  # Only for `run --env`.
  variables {
    path "vigil/environments/*" {
      capabilities = ["write", "destroy"]
    }
  }
}

# Only for `run --node`.
node {
  policy = "read"
}
