//! Values as people read them. Whatever a user or an agent wrote goes through `escape` first.

use std::time::Duration;

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use crate::api::{Text, Time};

/// Characters that move the cursor, begin an escape sequence, or reorder the text around them.
fn is_unsafe(c: char) -> bool {
    c.is_control() || matches!(c, '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// `text` on one line, with nothing in it that a terminal would act on.
pub fn escape(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if is_unsafe(c) { safe.extend(c.escape_default()) } else { safe.push(c) }
    }
    safe
}

/// As [`escape`], keeping the line breaks.
pub fn escape_lines(text: &str) -> String {
    text.lines().map(escape).collect::<Vec<_>>().join("\n")
}

/// A path or an argument, escaped.
pub fn plain(text: &Text) -> String {
    escape(&text.0.to_string_lossy())
}

/// A command on one line, with quotes where they show where an argument ends.
pub fn command(arguments: &[Text]) -> String {
    let quoted = arguments.iter().map(plain).map(|word| {
        let bare = !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || "-_./:=,+@%".contains(c));
        if bare { word } else { format!("'{}'", word.replace('\'', r"'\''")) }
    });
    quoted.collect::<Vec<_>>().join(" ")
}

/// Enough of a run's or an item's id to name it among millions.
pub fn short_id(id: &str) -> &str {
    id.get(..10).unwrap_or(id)
}

/// The first of `characters` that fit in `width` columns.
fn fitting(characters: impl Iterator<Item = char>, mut width: usize) -> Vec<char> {
    characters.take_while(|c| width.checked_sub(c.width().unwrap_or(0)).map(|left| width = left).is_some()).collect()
}

/// `text` in at most `width` columns.
pub fn without_end(text: &str, width: usize) -> String {
    match text.width() <= width {
        true => text.to_owned(),
        false => fitting(text.chars(), width.saturating_sub(1)).into_iter().chain(['…']).collect(),
    }
}

/// The same for a name or a path. Replicas and worktrees differ at the end, so that stays.
pub fn without_middle(text: &str, width: usize) -> String {
    if text.width() <= width {
        return text.to_owned();
    }
    let kept = width.saturating_sub(1);
    let (head, tail) = (fitting(text.chars(), kept / 2), fitting(text.chars().rev(), kept - kept / 2));
    head.into_iter().chain(['…']).chain(tail.into_iter().rev()).collect()
}

/// A duration in its two largest units: `250ms`, `42s`, `3m07s`, `5h12m`, `3d04h`.
pub fn duration(span: Duration) -> String {
    match span.as_secs() {
        0 => format!("{}ms", span.as_millis()),
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3_600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds @ ..86_400 => format!("{}h{:02}m", seconds / 3_600, seconds / 60 % 60),
        seconds => format!("{}d{:02}h", seconds / 86_400, seconds / 3_600 % 24),
    }
}

pub fn now() -> Time {
    Time(jiff::Timestamp::now())
}

/// The time from `start` to `end`, or zero if the clock stepped back between them.
pub fn between(start: Time, end: Time) -> Duration {
    end.0.duration_since(start.0).try_into().unwrap_or_default()
}

/// `42s ago`, or `in 3m07s`.
pub fn relative(time: Time, now: Time) -> String {
    if time > now {
        format!("in {}", duration(between(now, time)))
    } else if between(time, now).as_secs() == 0 {
        "just now".to_owned()
    } else {
        format!("{} ago", duration(between(time, now)))
    }
}

/// `in 3m07s`, or `now` once the time has come.
pub fn due(time: Time, now: Time) -> String {
    if time > now { relative(time, now) } else { "now".to_owned() }
}

/// The date and time in the user's zone.
pub fn clock(time: Time) -> String {
    time.0.to_zoned_datetime(jiff::tz::TimeZone::system()).strftime("%F %T%.3f").to_string()
}

/// `812 B`, `1.5 MiB`.
pub fn bytes(count: u64) -> String {
    match count.checked_ilog(1024).unwrap_or(0).min(5) {
        0 => format!("{count} B"),
        power => {
            let unit = ["KiB", "MiB", "GiB", "TiB", "PiB"][power as usize - 1];
            format!("{:.1} {unit}", count as f64 / 1024u64.pow(power) as f64)
        }
    }
}

/// The same in at most five columns: `1.5M`, `412M`.
pub fn short_bytes(count: u64) -> String {
    let power = count.checked_ilog(1024).unwrap_or(0).min(5);
    let (amount, unit) = (count as f64 / 1024u64.pow(power) as f64, ["B", "K", "M", "G", "T", "P"][power as usize]);
    if amount < 10.0 && power > 0 { format!("{amount:.1}{unit}") } else { format!("{amount:.0}{unit}") }
}

/// `1 run`, `3 runs`.
pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_that_a_terminal_acts_on_is_left() {
        assert_eq!(escape("a\x1b[2J\n\r\u{9b}\u{202e}é漢"), r"a\u{1b}[2J\n\r\u{9b}\u{202e}é漢");
        assert_eq!(command(&["sh".into(), "-c".into(), "it's\n".into(), "".into()]), r"sh -c 'it'\''s\n' ''");
    }

    #[test]
    fn durations_and_sizes_show_their_largest_units() {
        let spans = [250, 59_999, 187_000, 18_720_000, 273_600_000].map(|ms| duration(Duration::from_millis(ms)));
        assert_eq!(spans, ["250ms", "59s", "3m07s", "5h12m", "3d04h"]);
        assert_eq!([0, 1023, 1536, 4 << 30].map(bytes), ["0 B", "1023 B", "1.5 KiB", "4.0 GiB"]);
    }
}
