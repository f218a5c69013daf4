//! Groups the layers that have the same place in each block, such as all `q_proj`.

use std::collections::HashMap;

/// In fewer blocks, the layers are easy to follow in the order in which they run.
const LEAST_BLOCKS: usize = 3;

/// What stands before and after the number of a layer's block.
fn kind(name: &str) -> (Vec<&str>, Vec<&str>) {
    let mut parts = name.split('.');
    (parts.by_ref().take_while(|part| part.parse::<u64>().is_err()).collect(), parts.collect())
}

/// The positions of the names, in groups. There is one group, unless kinds of layers alternate.
pub fn groups(names: &[&str]) -> Vec<Vec<usize>> {
    let (mut places, mut groups) = (HashMap::new(), Vec::<Vec<usize>>::new());
    for (at, name) in names.iter().enumerate() {
        let place = *places.entry(kind(name)).or_insert(groups.len());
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
        let blocks = ["wte", "h.0.mlp.0", "h.0.mlp.2", "h.1.mlp.0", "h.1.mlp.2", "h.2.mlp.0", "h.2.mlp.2", "head"];
        assert_eq!(groups(&blocks), [&[0][..], &[1, 3, 5], &[2, 4, 6], &[7]]);
        assert_eq!(groups(&["encoder.0", "encoder.2", "encoder.4", "head"]), [[0, 1, 2, 3]]);
    }
}
