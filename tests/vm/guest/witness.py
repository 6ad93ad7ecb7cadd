"""An agent that would show any gap: it numbers lines on stderr, and answers each line of its input on stdout."""

import itertools
import os
import select

for tick in itertools.count():
    os.write(2, f"{tick}\n".encode())
    if select.select([0], [], [], 0.1)[0]:
        line = os.read(0, 4096)
        if not line:
            break
        os.write(1, line)
