//! The writer and the reader, on real files and pipes.
