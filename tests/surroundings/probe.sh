#!/bin/sh
# Writes all that a process can learn about itself to the file $1.
# Each line is a row of the table in docs/surroundings.md, a tab, and one fact.
row() { sed "s,^,$1\t,"; }
status() { grep -E "^($1):" /proc/self/status; }
own=/proc/$$
(
  environment=$(tr '\0' '\n' <$own/environ | sort)
  echo "$environment" | grep -vE '^(LANG|LC_.*|TERM)=' | row Environment
  echo "$environment" | grep -E '^(LANG|LC_.*)=' | row Locale
  echo "$environment" | grep '^TERM=' | row TERM
  pwd -P | row Directory
  umask | row umask
  cut -d' ' -f19,40,41 $own/stat | row 'Nice value and scheduling policy'
  status Cpus_allowed_list | row 'CPU affinity'
  ionice -p $$ | row 'I/O class'
  row 'OOM score' <$own/oom_score_adj
  row 'Resource limits' <$own/limits
  row Personality </proc/self/personality
  status 'Gid|Groups' | row Groups
  status NoNewPrivs | row no_new_privs
  status 'Uid|Cap.*' | row 'User and capabilities'
  { status 'Seccomp.*' && cat $own/attr/current 2>/dev/null; } | row 'Seccomp filters and security label'
  readlink $own/ns/* $own/root | row 'Namespaces and root directory'
  cat $own/loginuid $own/sessionid 2>/dev/null | row 'Login id and session keyring'
  status 'SigIgn|SigBlk' | row 'Ignored and blocked signals'
  { cat /proc/self/timerslack_ns $own/coredump_filter && status THP_enabled; } | row 'Memory and timer tuning'
  for fd in "$own"/fd/*; do
    number=${fd##*/}
    # The shell has this script open.
    [ "$(readlink "$fd")" != "$0" ] || continue
    flags=$(sed -n 's/^flags:\t//p' "$own/fdinfo/$number")
    fact="$number $(stat -L -c %F "$fd"), access $((flags & 3)), non-blocking $((flags >> 11 & 1))"
    if [ "$number" -le 2 ]; then echo "$fact" | row 'Standard descriptors'; else echo "$fact" | row 'Other descriptors'; fi
  done
  awk '{ print "leads its group", $1 == $5, "and session", $1 == $6, "terminal", $7 != 0 }' $own/stat | row 'Session and process group'
  row 'Parent and cgroup' </proc/$PPID/comm
  row 'Parent and cgroup' <$own/cgroup
) >"$1"
