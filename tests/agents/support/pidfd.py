"""Holds a process's pidfd, which Node cannot. It says `held`, then `ended`, and a line on stdin kills the process."""

import os
import select
import signal
import sys

pidfd = os.pidfd_open(int(sys.argv[1]))
print("held", flush=True)
while pidfd not in select.select([pidfd, 0], [], [])[0]:
    if not os.read(0, 1):
        sys.exit(1)
    signal.pidfd_send_signal(pidfd, signal.SIGKILL)
print("ended", flush=True)
