//! The memory that this process may use, and what it uses.

use std::path::Path;

use berth_core::units::Size;

/// `limit`, else the machine's memory or the limit on this process's cgroup, whichever is less.
pub fn capacity(limit: Option<Size>) -> Option<u64> {
    limit.map(|limit| limit.0).or_else(|| {
        let membership = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let of_cgroup = cgroup_limit(Path::new("/sys/fs/cgroup"), &membership);
        of_cgroup.into_iter().chain(kilobytes_in("/proc/meminfo", "MemTotal:")).min()
    })
}

pub fn resident_memory() -> Option<Size> {
    kilobytes_in("/proc/self/status", "VmRSS:").map(Size)
}

/// Without the pages of files, which the kernel can take back.
pub fn own_memory() -> Option<u64> {
    kilobytes_in("/proc/self/status", "RssAnon:")
}

/// The least of the limits on a cgroup and on those above it, in either version.
fn cgroup_limit(mount: &Path, membership: &str) -> Option<u64> {
    let hierarchies = [("", "memory.max"), ("memory", "memory.limit_in_bytes")];
    let files = hierarchies.into_iter().flat_map(|(controller, file)| {
        let group = membership.lines().find_map(|line| {
            let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
            controllers.split(',').any(|name| name == controller).then_some(group)
        });
        // A container may see only its own group, at the top.
        let groups = Path::new(group.unwrap_or_default().trim_start_matches('/')).ancestors();
        groups.map(move |group| mount.join(controller).join(group).join(file))
    });
    files.filter_map(|file| std::fs::read_to_string(file).ok()?.trim().parse().ok()).min()
}

/// In bytes.
fn kilobytes_in(file: &str, key: &str) -> Option<u64> {
    let text = std::fs::read_to_string(file).ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next()?;
    Some(value.parse::<u64>().ok()? << 10)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_limit_above_the_process_counts() {
        let mount = tempfile::tempdir().unwrap();
        for (file, limit) in [
            ("system.slice/memory.max", "3000\n"),
            ("system.slice/berth.service/memory.max", "max\n"),
            ("system.slice/other.service/memory.max", "10\n"),
            ("memory/memory.limit_in_bytes", "9000\n"),
            ("memory/jobs/one/memory.limit_in_bytes", "2000\n"),
        ] {
            let path = mount.path().join(file);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, limit).unwrap();
        }
        let limit = |membership| cgroup_limit(mount.path(), membership);
        assert_eq!(limit("0::/system.slice/berth.service\n"), Some(3000));
        assert_eq!(limit("5:cpu,cpuacct:/\n4:memory:/jobs/one\n0::/\n"), Some(2000));
        assert_eq!(limit("4:memory:/docker/not-visible\n"), Some(9000));
    }
}
