//! The files in `systemd/`, fitted to this binary and this home.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::api::{Code, Result};
use crate::start::manager::{Manager, quote};

pub const KEEPER: &str = "vigil-keeper.service";
pub const DAEMON: &str = "vigil.service";
pub const SOCKET: &str = "vigil.socket";
pub const ALL: [&str; 3] = [KEEPER, DAEMON, SOCKET];
/// Where the package puts the binary, and the shipped units look for it.
const PACKAGED: &str = "/usr/bin/vigil";

pub const ACCOUNT: &str = include_str!("../../../systemd/sysusers.conf");
pub const CONFIG: &str = include_str!("../../../systemd/config.toml");
pub const NEEDRESTART: &str = include_str!("../../../systemd/needrestart.conf");

fn shipped(manager: Manager) -> [&'static str; 3] {
    match manager {
        Manager::System => [
            include_str!("../../../systemd/system/vigil-keeper.service"),
            include_str!("../../../systemd/system/vigil.service"),
            include_str!("../../../systemd/system/vigil.socket"),
        ],
        Manager::User => [
            include_str!("../../../systemd/user/vigil-keeper.service"),
            include_str!("../../../systemd/user/vigil.service"),
            include_str!("../../../systemd/user/vigil.socket"),
        ],
    }
}

/// Each unit's name and text. The services run `binary`, with `variables` (`NAME=VALUE`) added.
pub fn render(manager: Manager, binary: &Path, variables: &[OsString]) -> Result<[(&'static str, String); 3]> {
    let is_refused = |byte: &u8| byte.is_ascii_control() || b"\"'\\".contains(byte);
    if binary.as_os_str().as_bytes().iter().any(is_refused) {
        return Err(Code::Invalid.error(format!(
            "systemd runs no program with a quote, a backslash or a control character in its path; move {binary:?}"
        )));
    }
    let word = |text: &std::ffi::OsStr| quote(text).replace('%', "%%");
    let lines: String = variables.iter().map(|variable| format!("Environment={}\n", word(variable))).collect();
    let fit = |text: &str| {
        text.replace(PACKAGED, &word(binary.as_os_str())).replacen("[Service]\n", &format!("[Service]\n{lines}"), 1)
    };
    Ok(std::array::from_fn(|index| (ALL[index], fit(shipped(manager)[index]))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_stays_one_word_and_no_specifier() {
        let variables = ["VIGIL_HOME=/h/%h\nExecStart=/bin/evil".into()];
        let [(_, keeper), ..] = render(Manager::User, Path::new("/opt/100% my/vigil"), &variables).unwrap();
        assert!(keeper.contains("\nExecStart=\"/opt/100%% my/vigil\" keeper --stub\n"), "{keeper}");
        assert!(keeper.contains("\nEnvironment=\"VIGIL_HOME=/h/%%h\\x0aExecStart=/bin/evil\"\n"), "{keeper}");
    }

    #[test]
    fn a_path_that_systemd_would_not_run_is_refused() {
        assert_eq!(render(Manager::User, Path::new("/it's/vigil"), &[]).unwrap_err().code, Code::Invalid);
    }

    #[test]
    fn a_transient_unit_has_the_settings_of_the_shipped_ones() {
        for setting in crate::start::manager::KEEPER_SETTINGS {
            for [keeper, ..] in [Manager::System, Manager::User].map(shipped) {
                assert!(keeper.lines().any(|line| line == setting), "{setting}");
            }
        }
    }
}
