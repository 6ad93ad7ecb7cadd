//! Why the kernel says "No such file" of a program that exists: what is missing is its interpreter.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

/// How much of a program is needed. A `#!` line has at most 256 bytes, and a loader's name follows the ELF headers.
pub(super) const HEAD: usize = 1024;

/// Names what a program that begins with `head` lacks, and says what to do where that is clear.
pub(super) fn missing(head: &[u8]) -> Option<(String, &'static str)> {
    let quoted = |name| format!("{:?}", OsStr::from_bytes(name));
    if let Some(line) = head.strip_prefix(b"#!") {
        let line = line.split(|byte| *byte == b'\n').next()?;
        let name = line.split(|byte| b" \t".contains(byte)).find(|word| !word.is_empty())?;
        let advice = "; the script has CRLF line ends, so convert it, as with dos2unix";
        return Some((format!("its interpreter {}", quoted(name)), if name.ends_with(b"\r") { advice } else { "" }));
    }
    let mut strings = head.strip_prefix(b"\x7fELF")?.split(|byte| *byte == 0);
    let name = strings.find(|text| text.starts_with(b"/") && text.windows(3).any(|part| part == b"/ld"));
    let loader = name.map_or("its loader".into(), |name| format!("its loader {}", quoted(name)));
    Some((loader, "; the program was built for another C library or processor"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_interpreter_is_read_as_the_kernel_reads_it() {
        let name = |head: &[u8]| missing(head).map(|(name, advice)| (name, advice.contains("CRLF")));
        assert_eq!(name(b"#!/bin/sh\r\necho\r\n"), Some((r#"its interpreter "/bin/sh\r""#.into(), true)));
        assert_eq!(name(b"#! \t/old/python -u\r\n"), Some((r#"its interpreter "/old/python""#.into(), false)));
        let elf = b"\x7fELF\x02\0\0/lib/ld-musl-x86_64.so.1\0";
        assert_eq!(name(elf), Some((r#"its loader "/lib/ld-musl-x86_64.so.1""#.into(), false)));
        assert_eq!((name(b"echo"), name(b"#!\n"), name(b"")), (None, None, None));
    }
}
