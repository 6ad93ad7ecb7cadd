# The least that each node's driver needs.
namespace "*" {
  # To see that an allocation is still wanted, and that a claim's job is gone.
  capabilities = ["read-job"]

  variables {
    path "vigil/*" {
      capabilities = ["read", "write", "destroy"]
    }
  }
}
