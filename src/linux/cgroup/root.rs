//! Finding a cgroup directory that vigil may own.
