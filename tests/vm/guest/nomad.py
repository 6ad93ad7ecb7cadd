"""The driver's package under a real Nomad, with the system service. The guest has no network."""

import json
from pathlib import Path
from typing import Any

from machine import ROOT, SYSTEM, Caller, assert_fields, until

NOMAD = Caller("root", {"PATH": "/test:/usr/sbin:/usr/bin:/sbin:/bin", "VIGIL_NODE_TIMEOUT": "2m"})
CLIENT = """
plugin_dir = "/opt/nomad/plugins"
plugin "vigil-driver" {
  config {}
}
disable_update_check = true
client {
  cpu_total_compute = 2000
  options = {
    "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean,consul,vault"
    "driver.allowlist" = "vigil"
  }
}
server { heartbeat_grace = "5m" }
"""
JOB = """
job "hog" {
  type = "batch"
  group "hog" {
    restart { attempts = 0 }
    reschedule {
      attempts = 0
      unlimited = false
    }
    task "hog" {
      driver = "vigil"
      config {
        name = "hog"
        token = "hog"
        command = ["dd", "if=/dev/zero", "of=/dev/null", "bs=200M", "count=1"]
      }
      resources { memory = 32 }
    }
  }
}
"""


def api(path: str) -> Any:
    result = NOMAD.attempt("nomad", "operator", "api", "-X", "GET", path)
    return json.loads(result.stdout) if result.stdout.startswith(("[", "{")) else []


def ending() -> Any:
    states = [(each["TaskStates"] or {}).get("hog", {}) for each in api("/v1/job/hog/allocations")]
    events = [event for state in states for event in state.get("Events") or []]
    return next((event for event in events if event["Type"] in ("Terminated", "Driver Failure")), None)


def nomads_memory_limit_is_enforced_and_reported_as_an_oom() -> None:
    caller = SYSTEM.ready()
    ROOT.run("dpkg", "--install", "/test/driver.deb")
    ROOT.run("install", "-d", "/opt/nomad/plugins")
    ROOT.run("ln", "-s", "/usr/lib/vigil/nomad-plugins/vigil-driver", "/opt/nomad/plugins/")
    Path("/tmp/client.hcl").write_text(CLIENT)
    Path("/tmp/hog.hcl").write_text(JOB)
    # Nomad's own unit has this score, which an agent must not inherit.
    unit = ["systemd-run", "--unit=nomad", "--property=OOMScoreAdjust=-1000"]
    ROOT.run(*unit, "/test/nomad", "agent", "-dev", "-log-level=warn", "-config=/tmp/client.hcl")
    until("the driver", lambda: any(node["Drivers"].get("vigil", {}).get("Healthy") for node in api("/v1/nodes")))
    NOMAD.run("nomad", "job", "run", "-detach", "/tmp/hog.hcl")
    until("the task's end", ending)
    assert ending()["Details"].get("oom_killed") == "true" and ending()["Signal"] == 9, ending()
    run = caller.json("inspect", "hog")
    assert_fields(run, state="crashed", cause="oom")
    assert run["limits"]["memory"] in (32 << 20, "32M"), run
    script = "id -un; cat /proc/self/oom_score_adj"
    assert NOMAD.run("vigil", "--host=nomad://", "run", "--memory=64M", "--", "sh", "-c", script) == "vigil\n0\n"
    ROOT.run("systemctl", "stop", "nomad")


SCENARIOS = [nomads_memory_limit_is_enforced_and_reported_as_an_oom]
