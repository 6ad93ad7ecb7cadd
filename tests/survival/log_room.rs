//! Logs stop short of the room that records need.

use std::fs;

use crate::common::*;

const MIB: u64 = 1 << 20;

/// Runs `test` on a vigil whose home is a file system of 16 MiB, of which logs must leave 4.
fn on_a_small_disk(test: impl FnOnce(&Vigil)) {
    struct Mounted(Vigil);
    impl Drop for Mounted {
        fn drop(&mut self) {
            self.0.shell("umount --lazy home").finish();
        }
    }
    in_mount_namespace(|| {
        let disk = Mounted(Vigil::new());
        disk.0.shell("mkdir home && mount -t tmpfs -o size=16m,mode=700 disk home").finish().ok();
        disk.0.start();
        test(&disk.0);
    });
}

fn free(vigil: &Vigil) -> u64 {
    let disk = rustix::fs::statvfs(&vigil.home).unwrap();
    disk.f_bavail * disk.f_frsize
}

/// Takes the room for logs, and a little of the reserve.
fn add_ballast(vigil: &Vigil) {
    fs::write(vigil.home.join("ballast"), vec![1; (free(vigil) - 7 * MIB / 2) as usize]).unwrap();
}

fn await_drops(vigil: &Vigil, run: &str) {
    until("output to be dropped", || vigil.inspect(run)["dropped_bytes"].as_u64() > Some(0));
}

#[test]
fn a_disk_that_a_log_has_filled_still_takes_launches_and_can_be_freed() {
    on_a_small_disk(|vigil| {
        for removal in [&["rm", "noisy"][..], &["prune"]] {
            vigil.ok(&["run", "-d", "--name", "noisy", "--log-max", "1G", "--", "yes"]);
            await_drops(vigil, "noisy");
            assert!((3 * MIB..5 * MIB).contains(&free(vigil)), "{} bytes are free", free(vigil));
            vigil.cli(&["run", "--", "sh", "-c", "exit 3"]).exits(3);

            vigil.ok(&["kill", "noisy"]);
            vigil.ok(removal);
            until("the space to be free", || free(vigil) > 10 * MIB);
        }
        let after = vigil.detach(&[], "echo logged again");
        vigil.wait(after.id());
        assert_eq!(vigil.logs(after.id()), "logged again\n");
    });
}

#[test]
fn many_noisy_runs_together_leave_the_reserve() {
    on_a_small_disk(|vigil| {
        let go = vigil.path("go");
        let script = format!("flock -s {} head -c 3000000 /dev/zero", quoted(&go));
        let held = fs::File::create(&go).unwrap();
        held.lock().unwrap();
        let runs: Vec<_> = (0..20).map(|_| vigil.detach(&["--log-max", "1M"], &script)).collect();
        held.unlock().unwrap();
        for run in &runs {
            assert_eq!(vigil.wait(run.id())["exit_code"], 0);
        }
        assert!(free(vigil) > 2 * MIB, "{} bytes are free", free(vigil));
        for run in &runs {
            let kept = vigil.cli(&["logs", run.id()]).ok().out().len() as u64;
            assert_eq!(kept + vigil.inspect(run.id()).number("dropped_bytes"), 3_000_000);
        }
    });
}

#[test]
fn a_log_at_its_cap_goes_on_when_there_is_no_room_for_more() {
    on_a_small_disk(|vigil| {
        let go = vigil.gate();
        let script = format!("head -c 1000000 /dev/zero; {}; seq 1000000", go.hold());
        let run = vigil.detach(&["--log-max", "256K"], &script);
        await_drops(vigil, run.id());
        add_ballast(vigil);
        go.open();
        vigil.wait(run.id());
        assert!(vigil.logs(run.id()).ends_with("\n999999\n1000000\n"));
    });
}

#[test]
fn a_lossless_writer_waits_for_room_and_loses_nothing() {
    on_a_small_disk(|vigil| {
        add_ballast(vigil);
        let run = vigil.detach(&["--lossless", "--log-max", "1G"], "exec head -c 5000000 /dev/zero");
        let writer = run.process();
        until("the writer to be held", || {
            writer.status("Name").as_deref() == Some("head") && writer.status("State").unwrap().starts_with('S')
        });
        assert!(free(vigil) > 2 * MIB && writer.is_alive());

        fs::remove_file(vigil.home.join("ballast")).unwrap();
        assert_eq!(vigil.wait(run.id())["exit_code"], 0);
        assert_eq!(vigil.logs(run.id()).len(), 5_000_000);
    });
}
