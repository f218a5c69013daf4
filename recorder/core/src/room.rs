//! How much memory is free, and how much of it the snapshots of the weights may take.
//!
//! Nobody can tell a program's later peaks, such as a longer batch. So snapshots are *kept* between
//! steps only while they are next to nothing. Larger ones are *borrowed*: taken just before the
//! optimizer's step and freed just after it, when no activations exist and the need can be foreseen.

use std::fs;
use std::path::{Path, PathBuf};

/// Snapshots are kept while the free memory is this many times their size.
const FREE_TO_KEEP: u64 = 100;
/// The copies of its weights that an optimizer makes within a step, at most: Adam with weight decay.
const TEMPORARIES: u64 = 3;
/// And those that it keeps as its state: Adam with AMSGrad.
const STATES: u64 = 3;

/// The free bytes that it takes to keep snapshots of `size` bytes between steps.
pub fn needed_to_keep(size: u64) -> u64 {
    size.saturating_mul(FREE_TO_KEEP)
}

/// The free bytes that it takes to hold snapshots of `size` bytes during an optimizer's step.
/// `stateless` of those bytes belong to weights whose state that step may create.
pub fn needed_to_borrow(size: u64, stateless: u64) -> u64 {
    size.saturating_mul(1 + TEMPORARIES).saturating_add(stateless.saturating_mul(STATES))
}

/// What this process can still allocate, by the least of the machine's available memory, its control
/// groups' limits and its own. `None` where the system does not tell, as outside Linux.
pub fn free_host_bytes() -> Option<u64> {
    free_under(Path::new("/"))
}

fn free_under(root: &Path) -> Option<u64> {
    let [machine, status, limits] =
        ["proc/meminfo", "proc/self/status", "proc/self/limits"].map(|file| read(&root.join(file)));
    let kibibytes = |text: &str, key| Some(number_after(text, key)? * 1024);
    let left = |limit, used| Some(number_after(&limits, limit)?.saturating_sub(kibibytes(&status, used)?));
    let own =
        [kibibytes(&machine, "MemAvailable:"), left("Max address space", "VmSize:"), left("Max data size", "VmData:")];
    own.into_iter().flatten().chain(control_groups(root).iter().filter_map(|group| free_in_group(group))).min()
}

fn read(file: &Path) -> String {
    fs::read_to_string(file).unwrap_or_default()
}

/// `None` also for words such as `unlimited`.
fn number_after(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next()?.parse().ok()
}

/// The process's groups and all above them. A container sees its own as the topmost.
fn control_groups(root: &Path) -> Vec<PathBuf> {
    let mut groups = Vec::new();
    for line in read(&root.join("proc/self/cgroup")).lines() {
        let (mount, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("sys/fs/cgroup", group),
            [_, kinds, group] if kinds.split(',').any(|kind| kind == "memory") => ("sys/fs/cgroup/memory", group),
            _ => continue,
        };
        groups.extend(Path::new(group.trim_start_matches('/')).ancestors().map(|own| root.join(mount).join(own)));
    }
    groups
}

fn free_in_group(group: &Path) -> Option<u64> {
    /// Version 1 writes "no limit" as a number near the largest.
    const UNLIMITED: u64 = 1 << 62;
    let number = |file| number_after(&read(&group.join(file)), "").filter(|&bytes| bytes < UNLIMITED);
    let limit = ["memory.max", "memory.high", "memory.limit_in_bytes"].into_iter().filter_map(number).min()?;
    let used = number("memory.current").or_else(|| number("memory.usage_in_bytes"))?;
    // Cached files count as used, but give way.
    let details = read(&group.join("memory.stat"));
    let cached =
        |kind| number_after(&details, &format!("total_{kind} ")).or(number_after(&details, &format!("{kind} ")));
    let cached: u64 = ["inactive_file", "active_file"].into_iter().filter_map(cached).sum();
    Some(limit.saturating_sub(used.saturating_sub(cached)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn free_with(files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let file = root.path().join(name);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, text).unwrap();
        }
        free_under(root.path())
    }

    const MACHINE: (&str, &str) = ("proc/meminfo", "MemTotal:  9000 kB\nMemFree:  10 kB\nMemAvailable:   1000 kB\n");

    #[test]
    fn the_tightest_limit_counts() {
        assert_eq!(free_with(&[]), None);
        assert_eq!(free_with(&[MACHINE]), Some(1_024_000));
        let status = ("proc/self/status", "VmSize:\t  100 kB\nVmData:\t  10 kB\n");
        for (limits, free) in [
            ("Max data size  unlimited  unlimited  bytes\nMax address space  200000  unlimited  bytes\n", 97_600),
            ("Max data size  20000  30000  bytes\nMax address space  unlimited  unlimited  bytes\n", 9_760),
        ] {
            assert_eq!(free_with(&[MACHINE, status, ("proc/self/limits", limits)]), Some(free));
        }
    }

    #[test]
    fn a_parent_groups_limit_counts_and_cached_files_do_not() {
        let version_2 = [
            MACHINE,
            ("proc/self/cgroup", "0::/job/task\n"),
            ("sys/fs/cgroup/job/task/memory.max", "max\n"),
            ("sys/fs/cgroup/job/task/memory.current", "10\n"),
            ("sys/fs/cgroup/job/memory.max", "5000\n"),
            ("sys/fs/cgroup/job/memory.current", "4500\n"),
            ("sys/fs/cgroup/job/memory.stat", "anon 4200\ninactive_file 200\nactive_file 100\n"),
        ];
        assert_eq!(free_with(&version_2), Some(800));
        let container_of_version_1 = [
            MACHINE,
            ("proc/self/cgroup", "5:cpu:/\n4:memory:/docker/0a1b\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "4500\n"),
            ("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 200\n"),
        ];
        assert_eq!(free_with(&container_of_version_1), Some(700));
    }
}
