//! The writer and the reader, on real files and pipes.

use std::fs;
use std::os::fd::{AsFd, OwnedFd};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tempfile::TempDir;

use super::*;
use crate::api::Stream::{Stderr, Stdout};
use crate::api::{LogRecord, LogsQuery};
use crate::linux::clock;
use crate::protocol::keeper::Streams;

struct Run {
    home: TempDir,
    streams: Streams,
    writer: Writer,
    pipe: (OwnedFd, OwnedFd),
}

impl Run {
    fn new(log_max: u64, lossless: bool) -> Self {
        let (home, streams) = (TempDir::new().unwrap(), Streams { log_max, lossless, ..Streams::default() });
        let writer = Writer::open(home.path().join("run"), &streams, &Room::default());
        Self { home, streams, writer, pipe: rustix::pipe::pipe().unwrap() }
    }

    fn dir(&self) -> std::path::PathBuf {
        self.home.path().join("run")
    }

    fn print(&mut self, bytes: &[u8]) -> Flow {
        assert_eq!(rustix::io::write(&self.pipe.1, bytes), Ok(bytes.len()));
        self.pump()
    }

    fn pump(&mut self) -> Flow {
        self.writer.pump(Stdout, self.pipe.0.as_fd())
    }

    /// The first offset that is kept, and the bytes from there on.
    fn kept(&self) -> (u64, Vec<u8>) {
        let mut reader = Reader::new(self.dir(), Stdout);
        let Some(Chunk { offset, mut bytes }) = reader.read(0).unwrap() else { return (0, Vec::new()) };
        while let Some(chunk) = reader.read(offset + bytes.len() as u64).unwrap() {
            assert_eq!(chunk.offset, offset + bytes.len() as u64);
            bytes.extend(chunk.bytes);
        }
        (offset, bytes)
    }

    fn dropped(&self) -> u64 {
        dropped_bytes(&self.dir(), &self.writer.progress(0))
    }

    /// A file where the directory belongs refuses every write, even root's.
    fn break_disk(&self) {
        fs::write(self.dir(), "").unwrap();
    }

    fn mend_disk(&self) {
        fs::remove_file(self.dir()).unwrap();
    }
}

#[test]
fn a_silent_run_gets_no_directory() {
    let mut run = Run::new(1024, false);
    assert_eq!(run.pump(), Flow::Empty);
    run.pipe.1 = run.pipe.0.try_clone().unwrap();
    assert_eq!(run.pump(), Flow::Ended);
    assert!(!run.dir().exists());
}

#[test]
fn only_a_few_floods_get_a_wide_pipe() {
    let (room, size) = (Room::default(), |run: &Run| rustix::pipe::fcntl_getpipe_size(&run.pipe.0).unwrap());
    let flood = || {
        let mut run = Run::new(1 << 20, false);
        run.writer = Writer::open(run.dir(), &run.streams, &room);
        (0..65).for_each(|_| _ = run.print(&[0; 64 << 10]));
        run
    };
    let mut floods: Vec<_> = (0..9).map(|_| flood()).collect();
    assert!(floods[..8].iter().all(|run| size(run) == 1 << 20) && size(&floods[8]) < 1 << 20);
    floods.remove(0);
    assert_eq!(size(&flood()), 1 << 20);
}

#[test]
fn output_that_just_fits_is_kept_whole() {
    let mut run = Run::new(10, false);
    assert_eq!(run.print(b"0123456789"), Flow::Empty);
    assert_eq!((run.kept(), run.dropped()), ((0, b"0123456789".into()), 0));
    run.print(b"a");
    assert_eq!((run.kept(), run.dropped()), ((5, b"56789a".into()), 5));
}

#[test]
fn a_cap_of_nothing_only_counts() {
    let mut run = Run::new(0, false);
    run.print(b"one");
    run.print(b"two");
    assert_eq!((run.kept().1, run.dropped()), (Vec::new(), 6));
    assert_eq!(Writer::open(run.dir(), &run.streams, &Room::default()).len(Stdout), 6);
}

#[test]
fn a_lossless_stream_waits_at_its_cap_until_it_is_taken() {
    let mut run = Run::new(10, true);
    assert_eq!(run.print(b"0123456789abcdefghij"), Flow::Held);
    run.writer.taken(Stdout, 4);
    assert_eq!((run.pump(), run.kept()), (Flow::Held, (0, b"0123456789".into())));
    run.writer.taken(Stdout, 5);
    assert_eq!((run.pump(), run.kept()), (Flow::Held, (5, b"56789abcde".into())));
    run.writer.lift_cap();
    assert_eq!((run.pump(), run.kept()), (Flow::Empty, (5, b"56789abcdefghij".into())));
}

#[test]
fn a_disk_that_takes_nothing_costs_a_counted_gap() {
    let mut run = Run::new(1024, false);
    run.break_disk();
    assert_eq!(run.print(b"lost"), Flow::Empty);
    run.mend_disk();
    run.print(b"kept");
    assert_eq!((run.kept(), run.dropped()), ((4, b"kept".into()), 4));
}

#[test]
fn a_disk_that_takes_nothing_holds_a_lossless_stream() {
    let mut run = Run::new(1024, true);
    run.break_disk();
    assert_eq!(run.print(b"piped"), Flow::Stuck);
    run.writer.append(Stderr, b"read");
    assert_eq!(run.writer.admit(Stderr), Err(Flow::Stuck));
    run.mend_disk();
    assert_eq!((run.pump(), run.writer.admit(Stderr)), (Flow::Empty, Ok(1020)));
    assert_eq!((run.kept(), run.dropped()), ((0, b"piped".into()), 0));
}

#[test]
fn a_log_whose_directory_was_deleted_goes_on() {
    let mut run = Run::new(1024, false);
    run.print(b"old");
    fs::remove_dir_all(run.dir()).unwrap();
    run.print(b"new");
    assert_eq!((run.kept(), run.dropped()), ((3, b"new".into()), 3));
}

#[test]
fn bytes_are_found_by_the_time_that_they_were_read() {
    let mut run = Run::new(1024, false);
    run.print(b"early");
    run.writer.append(Stderr, b"between");
    let between = clock::wall();
    run.print(b"late");
    let mut reader = Reader::new(run.dir(), Stdout);
    let (time, chunk) = reader.read_timed(1).unwrap().unwrap();
    assert!(time < between);
    assert_eq!(chunk.bytes, b"arly");
    assert_eq!([time, between].map(|since| reader.offset_since(since).unwrap()), [0, 5]);
    assert_eq!(reader.offset_since(between + std::time::Duration::from_secs(3600)).unwrap(), 9);
}

#[test]
fn the_stored_format_is_raw_bytes_and_sixteen_byte_marks() {
    let run = Run::new(1024, false);
    fs::create_dir(run.dir()).unwrap();
    fs::write(run.dir().join("stdout.00000000000000000007"), "abc").unwrap();
    let marks = [7u64, 1_000_000, 9, 2_000_000].map(u64::to_le_bytes);
    fs::write(run.dir().join("stdout.00000000000000000007.times"), marks.as_flattened()).unwrap();
    let mut reader = Reader::new(run.dir(), Stdout);
    let read = [0, 9].map(|offset| reader.read_timed(offset).unwrap().unwrap());
    let read = read.map(|(time, chunk)| (time.as_micros(), chunk.offset, chunk.bytes));
    assert_eq!(read, [(1_000_000, 7, b"ab".into()), (2_000_000, 9, b"c".into())]);
}

fn merged(run: &Run, query: &LogsQuery) -> String {
    let ends = [Stdout, Stderr].map(|stream| run.writer.len(stream));
    let mut merged = Merged::begin(&run.dir(), query, ends).unwrap();
    let shown = |record| match record {
        LogRecord::Output { data, .. } => data.0.into_string().unwrap(),
        LogRecord::Dropped { bytes, .. } => format!("<{bytes}>"),
        other => panic!("{other:?}"),
    };
    std::iter::from_fn(|| merged.next(ends).unwrap()).map(shown).collect()
}

#[test]
fn a_tail_counts_the_lines_of_both_streams_across_segments_and_gaps() {
    let mut run = Run::new(16, false);
    let output =
        [(Stdout, "long gone\nnine\n\n"), (Stderr, "E1\n"), (Stdout, "ten\n"), (Stderr, "E2\n"), (Stdout, "end")];
    for (stream, text) in output {
        run.writer.append(stream, text.as_bytes());
    }
    let tail = |count| merged(&run, &LogsQuery { tail: Some(count), ..LogsQuery::default() });
    assert_eq!([0, 1, 2, 5].map(tail), ["", "end", "E2\nend", "\nE1\nten\nE2\nend"]);
    assert_eq!(tail(u64::MAX), "<8>e\nnine\n\nE1\nten\nE2\nend");
    assert_eq!(merged(&run, &LogsQuery { tail: Some(9), tail_bytes: Some(2), ..LogsQuery::default() }), "2\nnd");
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_log_is_the_newest_output_within_the_cap_whoever_writes_it(
        cap in 1..400u64,
        steps in prop::collection::vec((prop::collection::vec(any::<u8>(), 1..100), 0..3), 1..12),
    ) {
        let (mut run, mut all) = (Run::new(cap, false), Vec::new());
        for (bytes, how) in steps {
            if how == 0 {
                run.writer = Writer::open(run.dir(), &run.streams, &Room::default());
            }
            if how == 1 {
                run.writer.append(Stdout, &bytes);
            } else {
                run.print(&bytes);
            }
            all.extend(bytes);
            let (start, kept) = run.kept();
            prop_assert_eq!(&kept[..], &all[start as usize..]);
            prop_assert!((cap.div_ceil(2).min(all.len() as u64)..=cap).contains(&(kept.len() as u64)));
            prop_assert_eq!(run.dropped(), start);
        }
    }
}
