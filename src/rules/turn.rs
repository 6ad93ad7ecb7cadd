//! Which of a run's processes a turn started.

use std::collections::HashMap;

/// A point in the order in which processes are born.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark {
    /// The clock tick since boot.
    pub tick: u64,
    /// The last pid that was given out, which orders the births within that tick. None puts them all before the mark.
    pub last_pid: Option<u32>,
}

/// One of the run's own processes.
#[derive(Clone, Copy, Debug)]
pub struct Member {
    pub pid: u32,
    pub parent: u32,
    pub tick: u64,
}

impl Member {
    fn is_after(&self, mark: Mark) -> bool {
        self.tick > mark.tick || self.tick == mark.tick && mark.last_pid.is_some_and(|last| self.pid > last)
    }
}

/// Those that were born between `began` and `asked`, and all that descend from them. What the agent starts after
/// `asked` is its next work. A process whose parents have all gone is taken for the turn's.
pub fn started_between(members: &[Member], began: Mark, asked: Mark) -> Vec<Member> {
    let by_pid: HashMap<_, _> = members.iter().map(|member| (member.pid, member)).collect();
    let is_the_turns = |member: &&Member| {
        let lineage = std::iter::successors(Some(*member), |member| by_pid.get(&member.parent).copied());
        let eldest = lineage.take(members.len()).take_while(|member| member.is_after(began)).last();
        eldest.is_some_and(|eldest| !eldest.is_after(asked) || !by_pid.contains_key(&eldest.parent))
    };
    members.iter().filter(is_the_turns).copied().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_turn_has_what_was_born_in_it_and_their_descendants_and_orphans() {
        let members = [
            (10, 1, 5),    // the agent
            (20, 10, 100), // a server from just before the turn
            (21, 10, 100), // a command from just after its start
            (30, 21, 300), // which forks during the stop,
            (31, 1, 300),  // also twice
            (32, 10, 300), // the agent's next command
            (33, 32, 301),
        ];
        let members = members.map(|(pid, parent, tick)| Member { pid, parent, tick });
        let (began, asked) = (Mark { tick: 100, last_pid: Some(20) }, Mark { tick: 200, last_pid: Some(29) });
        let pids: Vec<_> = started_between(&members, began, asked).iter().map(|member| member.pid).collect();
        assert_eq!(pids, [21, 30, 31]);
    }
}
