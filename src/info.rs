//! `info`: what was found, and what limits pinning here.
#![forbid(unsafe_code)]

use anyhow::{Context, Result};
use cuda_pinned::sim::Sim;
use cuda_pinned::{Device, DeviceInfo, HostInfo};
use cuda_pinned_sys::Library;
use serde_json::{Value, json};

use crate::machine::{self, Choice, version};
use crate::output::{Output, one_line, size};

pub fn run(choice: Choice, output: &Output) -> Result<()> {
    // Only the first GPU is opened, since opening one takes memory on it.
    let found = if choice.sim {
        Ok((Sim::new().device(0)?.info(), 1))
    } else {
        Device::open(0).and_then(|device| Ok((device.info(), Device::count()?)))
    };
    let found = match found {
        Err(why) if choice.gpu => return Err(why).context("no GPU"),
        found => found.map_err(|why| one_line(&why.into())),
    };
    // It can be there when the driver or the GPU is not.
    let library = (!choice.sim).then(Library::load).and_then(Result::ok);
    let library = library.map(|library| {
        let number = (library.version() / 1000, library.version() % 1000 / 10);
        (version(number), library.path().to_string_lossy())
    });
    let host = HostInfo::read();

    let mut facts = match &found {
        Ok((device, count)) => device_facts(device, *count),
        Err(why) => vec![("GPU", format!("none: {why}"))],
    };
    if let Some((version, path)) = &library {
        facts.push(("libcudart", format!("CUDA {version}, {path}")));
    }
    facts.extend(host_facts(&host));
    for (label, fact) in facts {
        output.line(format_args!("{label:<14}{fact}"))?;
    }

    output.object(&json!({
        "ok": true,
        "error": null,
        "device": found.as_ref().ok().map(|(device, _)| device_object(device)),
        "device_count": found.as_ref().map_or(0, |(_, count)| *count),
        "no_gpu": found.as_ref().err(),
        "library": library.map(|(version, path)| json!({ "version": version, "path": path })),
        "host": {
            "available_bytes": host.available_bytes,
            "limited_by": host.limited_by,
            "huge_pages": host.huge_pages,
            "cpus": machine::cpus(),
            "threads": host.threads,
        },
    }))
}

fn device_facts(device: &DeviceInfo, count: usize) -> Vec<(&'static str, String)> {
    let memory = size(device.total_bytes as u64);
    let mut gpu = format!("{}, {memory}", device.name);
    if count > 1 {
        gpu += &format!(" (the first of {count})");
    }
    let mut facts = vec![("GPU", gpu)];
    if !device.pci_address.is_empty() {
        facts.push(("PCI address", device.pci_address.clone()));
    }
    facts.extend(device.numa_node.map(|node| ("NUMA node", node.to_string())));
    let registering = match (device.can_register, device.can_register_read_only) {
        (true, true) => "yes, read-only memory too",
        (true, false) => "yes, but not read-only memory",
        (false, _) => "no, so buffers come from cudaHostAlloc",
    };
    facts.push(("Registering", registering.into()));
    let driver = version(device.driver_version);
    facts.push(("Driver", format!("up to CUDA {driver}")));
    facts
}

fn host_facts(host: &HostInfo) -> [(&'static str, String); 3] {
    let room = match (host.available_bytes, host.limited_by) {
        (Some(bytes), Some(limit)) => format!("{} ({limit})", size(bytes as u64)),
        _ => "the system does not say".into(),
    };
    let huge_pages = if host.huge_pages {
        "yes"
    } else {
        "no, so large buffers take longer to pin"
    };
    let cpus = format!("{}, of which {} are used", machine::cpus(), host.threads);
    [
        ("Room to pin", room),
        ("Huge pages", huge_pages.into()),
        ("CPUs", cpus),
    ]
}

fn device_object(device: &DeviceInfo) -> Value {
    json!({
        "name": device.name,
        "simulated": device.simulated,
        "total_bytes": device.total_bytes,
        "pci_address": Some(&device.pci_address).filter(|address| !address.is_empty()),
        "numa_node": device.numa_node,
        "can_register": device.can_register,
        "can_register_read_only": device.can_register_read_only,
        "cuda_runtime": version(device.runtime_version),
        "cuda_driver": version(device.driver_version),
    })
}
