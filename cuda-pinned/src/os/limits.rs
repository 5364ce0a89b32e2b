//! How much memory is left, by the kernel's estimate and by the limits of this process's cgroups.
#![forbid(unsafe_code)]

use std::fs;
use std::path::{Path, PathBuf};

use super::claim::stated_room;
use super::{Lazy, Room};

/// The file names of one version of the memory controller.
struct Controller {
    mount: &'static str,
    /// The limit that kills, and then any that throttles. Pinned memory never gives way to either.
    limits: &'static [&'static str],
    usage: &'static str,
    /// Lines of `memory.stat` for the page cache, which counts as used but gives way.
    cache: [&'static str; 2],
}

const V1: Controller = Controller {
    mount: "memory",
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    cache: ["total_inactive_file", "total_active_file"],
};
const V2: Controller = Controller {
    mount: "",
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    cache: ["inactive_file", "active_file"],
};

struct Cgroup {
    folder: PathBuf,
    controller: &'static Controller,
}

impl Cgroup {
    fn number(&self, file: &str) -> Option<usize> {
        fs::read_to_string(self.folder.join(file))
            .ok()?
            .trim()
            .parse()
            .ok()
    }

    /// `None` without a limit, which version 2 writes as `max` and version 1 as a huge number.
    fn room(&self) -> Option<usize> {
        let limits = self.controller.limits.iter();
        let limit = limits
            .filter_map(|file| self.number(file))
            .min()
            .filter(|&bytes| (bytes as u64) < 1 << 62)?;
        let usage = self.number(self.controller.usage)?;
        let stat = fs::read_to_string(self.folder.join("memory.stat")).unwrap_or_default();
        let cache = self
            .controller
            .cache
            .iter()
            .filter_map(|name| field(&stat, name))
            .sum();
        Some(limit.saturating_sub(usage.saturating_sub(cache)))
    }
}

fn field(text: &str, name: &str) -> Option<usize> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == name).then(|| words.next()?.parse().ok())?
    })
}

/// The process's cgroups and their ancestors. A container may see its own group at the root of
/// the mount, whatever path `membership` gives, and the root is always among the ancestors.
fn cgroups(root: &Path, membership: &str) -> Vec<Cgroup> {
    let mut found = Vec::new();
    for line in membership.lines() {
        let (controller, path) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", path] => (&V2, path),
            [_, names, path] if names.split(',').any(|name| name == "memory") => (&V1, path),
            _ => continue,
        };
        let folders = Path::new(path.trim_start_matches('/')).ancestors();
        found.extend(
            folders
                .map(|folder| Cgroup {
                    folder: root.join(controller.mount).join(folder),
                    controller,
                })
                .filter(|group| group.folder.join(controller.limits[0]).exists()),
        );
    }
    found
}

fn tightest(meminfo: &str, groups: &[Cgroup]) -> Option<Room> {
    let system = field(meminfo, "MemAvailable:").map(|kib| Room {
        bytes: kib.saturating_mul(1024),
        limit: "the system's free memory",
    });
    let groups = groups.iter().filter_map(Cgroup::room);
    let groups = groups.map(|bytes| Room {
        bytes,
        limit: "the cgroup's memory limit",
    });
    groups.chain(system).min_by_key(|room| room.bytes)
}

/// The user's figure, or else the estimate. A bad figure is left for a claim to report.
pub(crate) fn available_memory() -> Option<Room> {
    static GROUPS: Lazy<Vec<Cgroup>> = Lazy::new();
    if let Ok(Some(room)) = stated_room() {
        return Some(room);
    }
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let groups = GROUPS.own(|| cgroups(Path::new("/sys/fs/cgroup"), &read("/proc/self/cgroup")));
    tightest(&read("/proc/meminfo"), groups)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MEMINFO: &str = "MemTotal: 9000 kB\nMemAvailable:    8000 kB\n";

    fn room(membership: &str, files: &[(&str, &str)]) -> Room {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        tightest(MEMINFO, &cgroups(root.path(), membership)).unwrap()
    }

    #[test]
    fn a_parent_cgroup_limits_its_child_and_page_cache_counts_as_free() {
        let files = [
            ("a/b/memory.max", "max\n"),
            ("a/b/memory.current", "10\n"),
            ("a/memory.max", "5000\n"),
            ("a/memory.current", "3000\n"),
            (
                "a/memory.stat",
                "anon 1\ninactive_file 400\nactive_file 100\n",
            ),
        ];
        let expected = Room {
            bytes: 2500,
            limit: "the cgroup's memory limit",
        };
        assert_eq!(room("0::/a/b\n", &files), expected);
    }

    #[test]
    fn the_lower_of_the_hard_and_the_throttling_limit_counts() {
        for (max, high) in [("max", "900"), ("900", "max"), ("2000", "900")] {
            let files = [
                ("memory.max", max),
                ("memory.high", high),
                ("memory.current", "100"),
            ];
            assert_eq!(room("0::/\n", &files).bytes, 800);
        }
    }

    #[test]
    fn a_version_1_container_finds_its_limit_at_the_root_of_the_mount() {
        let files = [
            ("memory/memory.limit_in_bytes", "700\n"),
            ("memory/memory.usage_in_bytes", "200\n"),
        ];
        assert_eq!(room("5:cpu:/x\n4:memory:/docker/abc\n", &files).bytes, 500);
    }

    #[test]
    fn without_a_cgroup_limit_free_memory_decides() {
        let files = [
            ("memory/memory.limit_in_bytes", "9223372036854771712\n"),
            ("memory/memory.usage_in_bytes", "1\n"),
        ];
        let expected = Room {
            bytes: 8000 * 1024,
            limit: "the system's free memory",
        };
        assert_eq!(room("4:memory:/\n", &files), expected);
    }
}
