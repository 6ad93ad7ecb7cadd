//! Putting children under their parents, with the lines that show it.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;

/// Every node, depth first, with the branch to draw before it. One whose parent is not among them is a root.
pub fn arrange<'a, T, K: Eq + Hash>(nodes: &'a [T], link: impl Fn(&'a T) -> (K, Option<K>)) -> Vec<(String, &'a T)> {
    let present: HashSet<K> = nodes.iter().map(|node| link(node).0).collect();
    let mut children: HashMap<Option<K>, Vec<&T>> = HashMap::new();
    for node in nodes {
        children.entry(link(node).1.filter(|parent| present.contains(parent))).or_default().push(node);
    }
    let roots = children.remove(&None).unwrap_or_default();
    let mut ahead: Vec<_> = roots.into_iter().rev().map(|root| (String::new(), String::new(), root)).collect();
    let mut arranged = Vec::with_capacity(nodes.len());
    while let Some((branch, trunk, node)) = ahead.pop() {
        arranged.push((branch, node));
        let own = children.remove(&Some(link(node).0)).unwrap_or_default();
        ahead.extend(own.into_iter().rev().enumerate().map(|(from_last, child)| {
            let (fork, below) = if from_last == 0 { ("└─ ", "   ") } else { ("├─ ", "│  ") };
            (format!("{trunk}{fork}"), format!("{trunk}{below}"), child)
        }));
    }
    arranged
}

#[cfg(test)]
mod tests {
    #[test]
    fn children_follow_their_parent_and_an_orphan_is_a_root() {
        let nodes = [(1, None), (2, Some(1)), (3, Some(9)), (4, Some(1)), (5, Some(2))];
        let lines: Vec<_> =
            super::arrange(&nodes, |node| *node).iter().map(|(to, node)| format!("{to}{}", node.0)).collect();
        assert_eq!(lines, ["1", "├─ 2", "│  └─ 5", "└─ 4", "3"]);
    }
}
