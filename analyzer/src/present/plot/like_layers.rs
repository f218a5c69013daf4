//! Groups the layers that have the same place in each block, such as all `q_proj`.

use std::collections::HashMap;

const LEAST_BLOCKS: usize = 2;

/// The name without one of its numbers, for each of them.
fn patterns(name: &str) -> impl Iterator<Item = Vec<&str>> {
    let parts: Vec<_> = name.split('.').collect();
    (0..parts.len())
        .filter_map(move |at| parts[at].parse::<u64>().ok().map(|_| [&parts[..at], &["*"], &parts[at + 1..]].concat()))
}

/// The positions of the names, in groups. There is one group, unless kinds of layers alternate.
pub fn groups(names: &[&str]) -> Vec<Vec<usize>> {
    let (mut places, mut groups) = (HashMap::new(), Vec::<Vec<usize>>::new());
    let mut counts = HashMap::<_, usize>::new();
    names.iter().flat_map(|name| patterns(name)).for_each(|pattern| *counts.entry(pattern).or_default() += 1);
    for (at, name) in names.iter().enumerate() {
        // Two layers that are only numbered are more likely a stem and a head.
        let repeats = |pattern: &Vec<&str>| counts[pattern] >= LEAST_BLOCKS + usize::from(pattern[0] == "*");
        let kind = patterns(name).find(repeats).unwrap_or(vec![name]);
        let place = *places.entry(kind).or_insert(groups.len());
        groups.resize_with(places.len(), Vec::new);
        groups[place].push(at);
    }
    let alternates = |group: &&Vec<usize>| group.len() >= LEAST_BLOCKS && group[1] > group[0] + 1;
    let alternating: usize = groups.iter().filter(alternates).map(Vec::len).sum();
    if 2 * alternating > names.len() { groups } else { vec![(0..names.len()).collect()] }
}

#[cfg(test)]
mod tests {
    use super::groups;

    #[test]
    fn layers_that_alternate_are_grouped_and_a_plain_stack_is_not() {
        let blocks =
            ["0", "1.h.0.mlp.0", "1.h.0.mlp.2", "1.h.1.mlp.0", "1.h.1.mlp.2", "1.h.2.mlp.0", "1.h.2.mlp.2", "2"];
        assert_eq!(groups(&blocks), [&[0][..], &[1, 3, 5], &[2, 4, 6], &[7]]);
        assert_eq!(groups(&["h.0.q", "h.0.v", "h.1.q", "h.1.v"]), [[0, 2], [1, 3]]);
        assert_eq!(groups(&["encoder.0", "encoder.2", "encoder.4", "head"]), [[0, 1, 2, 3]]);
    }
}
