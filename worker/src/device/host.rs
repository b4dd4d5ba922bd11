//! How much host memory this process holds, and how much it could still take.

use std::{fs, path::Path};

use plimsoll_units::Bytes;

const CGROUP_MOUNT: &str = "/sys/fs/cgroup";

/// The least of what the machine and each enclosing cgroup have free. File caches count as free.
pub fn free_memory() -> Option<Bytes> {
    let machine = machine_memory("MemAvailable:")?;
    let in_cgroups = own_cgroups().into_iter().map(|cgroup| cgroup.free);
    in_cgroups.chain([machine]).min()
}

/// A host's free memory never holds still, so no promise rests on its last tenth.
pub(super) fn steady(free: Bytes) -> Bytes {
    free / 10 * 9
}

/// Whether a cgroup keeps this process to less than the whole machine.
pub fn is_limited() -> bool {
    let machine = machine_memory("MemTotal:").unwrap_or_default();
    own_cgroups().iter().any(|cgroup| cgroup.limit < machine)
}

/// What this process holds that the kernel cannot reclaim without swap.
pub fn resident_memory() -> Option<Bytes> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let kib = field(&status, "RssAnon:")? + field(&status, "RssShmem:")?;
    Some(Bytes(kib * 1024))
}

fn machine_memory(name: &str) -> Option<Bytes> {
    let kib = field(&fs::read_to_string("/proc/meminfo").ok()?, name)?;
    Some(Bytes(kib * 1024))
}

/// What one version of cgroups calls its memory figures.
struct CgroupNames {
    /// The lowest of these limits counts. Past `memory.high`, a process is throttled to a crawl.
    limit_files: &'static [&'static str],
    usage_file: &'static str,
    /// The lines of `memory.stat` that count reclaimable file caches. A file that has been read
    /// twice is active. Files in a tmpfs, which cannot be reclaimed, are in neither line.
    cache_fields: [&'static str; 2],
}

const CGROUP_V1: CgroupNames = CgroupNames {
    limit_files: &["memory.limit_in_bytes"],
    usage_file: "memory.usage_in_bytes",
    cache_fields: ["total_inactive_file", "total_active_file"],
};

const CGROUP_V2: CgroupNames = CgroupNames {
    limit_files: &["memory.max", "memory.high"],
    usage_file: "memory.current",
    cache_fields: ["inactive_file", "active_file"],
};

struct CgroupMemory {
    limit: Bytes,
    free: Bytes,
}

fn own_cgroups() -> Vec<CgroupMemory> {
    let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    enclosing_cgroups(Path::new(CGROUP_MOUNT), &membership)
}

/// The enclosing cgroups that have a limit. `membership` is the text of `/proc/self/cgroup`.
fn enclosing_cgroups(mount: &Path, membership: &str) -> Vec<CgroupMemory> {
    let mut cgroups = Vec::new();
    for line in membership.lines() {
        // A line is `id:controllers:path`.
        let fields: Vec<_> = line.splitn(3, ':').collect();
        let [_, controllers, path] = fields[..] else {
            continue;
        };
        let (root, names) = match controllers {
            "" => (mount.to_owned(), &CGROUP_V2),
            "memory" => (mount.join("memory"), &CGROUP_V1),
            _ => continue,
        };
        for group in Path::new(path.trim_start_matches('/')).ancestors() {
            cgroups.extend(read_cgroup(&root.join(group), names));
        }
    }
    cgroups
}

/// Returns `None` if the cgroup has no limit.
fn read_cgroup(folder: &Path, names: &CgroupNames) -> Option<CgroupMemory> {
    let read = |name: &str| fs::read_to_string(folder.join(name)).ok();
    let number = |name: &&str| read(name)?.trim().parse().ok().map(Bytes);
    let limit = names.limit_files.iter().filter_map(number).min()?;
    let usage = number(&names.usage_file)?;
    let stat = read("memory.stat").unwrap_or_default();
    let caches = names.cache_fields.iter();
    let cache = Bytes(caches.filter_map(|name| field(&stat, name)).sum());
    Some(CgroupMemory {
        limit,
        free: limit.saturating_sub(usage.saturating_sub(cache)),
    })
}

fn field(table: &str, name: &str) -> Option<u64> {
    table.lines().find_map(|line| {
        let value = line.strip_prefix(name)?.split_whitespace().next()?;
        value.parse().ok()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn free_with(files: &[(&str, &str)], membership: &str) -> Option<u64> {
        let mount = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = mount.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let cgroups = enclosing_cgroups(mount.path(), membership);
        cgroups.iter().map(|cgroup| cgroup.free.0).min()
    }

    #[test]
    fn the_tightest_enclosing_cgroup_decides() {
        let files = [
            ("pod/memory.max", "1000\n"),
            ("pod/memory.current", "700\n"),
            ("pod/memory.stat", "anon 500\ninactive_file 200\n"),
            ("pod/worker/memory.max", "max\n"),
            ("pod/worker/memory.current", "100\n"),
        ];
        assert_eq!(free_with(&files, "0::/pod/worker\n"), Some(500));
        assert_eq!(free_with(&files, "0::/elsewhere\n"), None);
    }

    #[test]
    fn a_checkpoint_that_was_read_twice_is_free_memory_and_a_tmpfs_is_not() {
        let stat = "anon 100\nfile 850\nshmem 50\ninactive_file 100\nactive_file 700\n";
        let version_2 = [
            ("memory.max", "1000\n"),
            ("memory.current", "950\n"),
            ("memory.stat", stat),
        ];
        assert_eq!(free_with(&version_2, "0::/\n"), Some(850));

        let stat = "active_file 1\ntotal_inactive_file 100\ntotal_active_file 700\n";
        let version_1 = [
            ("memory/memory.limit_in_bytes", "1000\n"),
            ("memory/memory.usage_in_bytes", "950\n"),
            ("memory/memory.stat", stat),
        ];
        assert_eq!(free_with(&version_1, "4:memory:/\n"), Some(850));
    }

    #[test]
    fn the_lower_of_memory_high_and_memory_max_is_the_limit() {
        for (max, high, free) in [
            ("max", "600", 500),
            ("900", "600", 500),
            ("400", "600", 300),
        ] {
            let files = [
                ("memory.max", max),
                ("memory.high", high),
                ("memory.current", "100"),
            ];
            assert_eq!(free_with(&files, "0::/\n"), Some(free));
        }
    }
}
