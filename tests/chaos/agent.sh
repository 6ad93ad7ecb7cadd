#!/bin/sh
# An agent that carries out the lines sent to DIR/orders, and writes what it did in DIR/journal.
dir=$1
printed=0

note() { echo "$*" >>"$dir/journal"; }

print() {
    while [ "$printed" -lt "$1" ]; do
        echo "line $printed of an agent that counts, padded to fill a pipe sooner"
        printed=$((printed + 1))
    done
}

note "started $$"
while read -r number order <&3; do
    eval "$order"
    note "done-$number $?"
done 3<>"$dir/orders"
