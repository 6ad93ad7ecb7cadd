# Runs an agent once for each dispatch, and never twice:
#
#   nomad job run review.nomad.hcl
#   echo 'Review the last commit of /srv/app' | nomad job dispatch review -
job "review" {
  type = "batch"

  parameterized {
    payload = "required"
  }

  group "agent" {
    # Restarts are vigil's, and a silent node keeps its agent.
    restart {
      attempts = 0
      mode     = "fail"
    }
    reschedule {
      attempts  = 0
      unlimited = false
    }
    disconnect {
      lost_after = "87600h"
      replace    = false
      reconcile  = "keep_original"
    }

    task "review" {
      driver = "vigil"

      # A prompt in a file stays text. In the config block, Nomad would read it as a template.
      dispatch_payload {
        file = "prompt"
      }

      config {
        command = ["sh", "-c", "exec claude -p < local/prompt"]
        token   = "${NOMAD_JOB_ID}"
        timeout = "2h"
      }

      resources {
        memory = 2048
      }
    }
  }
}
