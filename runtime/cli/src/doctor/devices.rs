//! The RDMA libraries, devices and ports. Devices are read from sysfs, which needs no library.

use super::{Finding, list, read};
use rustix::fs::{Access, access};
use std::net::{IpAddr, Ipv6Addr};
use std::path::Path;

/// The Ethernet MTU that RoCE's largest packet, of 4 KiB, fits in.
const FULL_MTU: u32 = 4200;

pub(super) fn libraries() -> Finding {
    match verbring_sys::Library::open() {
        Ok(_) => Finding::ok("libraries", "libibverbs and librdmacm load"),
        Err(error) => Finding::warn(
            "libraries",
            format_args!("rdma:// is unavailable: {error}"),
            "sudo apt install libibverbs1 librdmacm1 ibverbs-providers",
        ),
    }
}

#[derive(Default)]
pub(super) struct Survey {
    pub findings: Vec<Finding>,
    /// One for each port that is up and has one.
    pub addresses: Vec<IpAddr>,
}

/// `addresses` are the host's, each with its interface.
pub(super) fn survey(root: &Path, addresses: &[(&str, IpAddr)]) -> Survey {
    let (mut survey, class) = (Survey::default(), root.join("sys/class/infiniband"));
    let devices = list(&class);
    if devices.is_empty() {
        let outward = addresses.iter().find(|(_, address)| !address.is_loopback());
        let interface = outward.map_or("eth0", |(interface, _)| interface);
        survey.findings.push(Finding::warn(
            "devices",
            "no RDMA device, so only shm:// and tcp:// work; Soft-RoCE can stand in",
            format_args!(
                "sudo modprobe rdma_rxe && sudo rdma link add rxe0 type rxe netdev {interface}"
            ),
        ));
        return survey;
    }
    survey.findings.push(Finding::ok("devices", devices.join(", ")));
    survey.findings.extend(device_files(&root.join("dev/infiniband")));
    for device in &devices {
        for port in list(class.join(device).join("ports")) {
            survey.port(root, &class.join(device), &format!("{device}/{port}"), &port, addresses);
        }
    }
    survey
}

fn device_files(directory: &Path) -> Option<Finding> {
    let mut files = list(directory);
    files.retain(|file| file == "rdma_cm" || file.starts_with("uverbs"));
    if !files.iter().any(|file| file == "rdma_cm") || files.len() < 2 {
        let text = "/dev/infiniband lacks rdma_cm or uverbs; a container has to be given them";
        return Some(Finding::fail("devices", text, "sudo modprobe -a rdma_ucm ib_uverbs"));
    }
    let is_shut = |file: &&String| access(directory.join(file), Access::WRITE_OK).is_err();
    files.iter().find(is_shut).map(|file| {
        let text = format!("this user cannot open /dev/infiniband/{file}");
        Finding::fail(
            "devices",
            text,
            "sudo chmod a+rw /dev/infiniband/rdma_cm /dev/infiniband/uverbs*",
        )
    })
}

impl Survey {
    fn port(
        &mut self,
        root: &Path,
        device: &Path,
        name: &str,
        number: &str,
        ips: &[(&str, IpAddr)],
    ) {
        let port = device.join("ports").join(number);
        let (state, layer) = (read(port.join("state")), read(port.join("link_layer")));
        let state = state.rsplit(' ').next().unwrap_or_default();
        let (gids, interfaces) = (gids(&port), interfaces(device, &port));
        let first = interfaces.first().map_or("INTERFACE", String::as_str);
        if state != "ACTIVE" {
            let remedy = match state {
                "INIT" => "sudo systemctl start opensm".into(),
                _ => format!("sudo ip link set {first} up"),
            };
            return self.findings.push(Finding::warn("port", format!("{name} is {state}"), remedy));
        }
        let rate = read(port.join("rate"));
        self.findings.push(Finding::ok("port", format!("{name} is ACTIVE: {layer}, {rate}")));
        let own = ips.iter().filter(|(interface, _)| interfaces.iter().any(|own| own == interface));
        let Some(&(interface, address)) = own.min_by_key(|(_, address)| address.is_ipv6()) else {
            let text = format!("{name} has no IP address, which rdma:// needs");
            let remedy = match interfaces.is_empty() && layer == "InfiniBand" {
                true => "sudo modprobe ib_ipoib".into(),
                false => format!("sudo ip address add ADDRESS/PREFIX dev {first}"),
            };
            return self.findings.push(Finding::warn("GIDs", text, remedy));
        };
        self.addresses.push(address);
        let text = format!("{name} is {address} on {interface}; GIDs {}", gids.join(", "));
        self.findings.push(Finding::ok("GIDs", text));
        let Ok(mtu) = read(root.join("sys/class/net").join(interface).join("mtu")).parse::<u32>()
        else {
            return;
        };
        let text = format!("{interface} has an MTU of {mtu}");
        self.findings.push(if layer == "Ethernet" && mtu < FULL_MTU {
            let text = format!("{text}; 4 KiB packets need {FULL_MTU}, on switches and peers too");
            Finding::warn("MTU", text, format!("sudo ip link set {interface} mtu {FULL_MTU}"))
        } else {
            Finding::ok("MTU", text)
        });
    }
}

/// Each with its index; the table's empty entries are left out.
fn gids(port: &Path) -> Vec<String> {
    let describe = |index: String| {
        let gid: Ipv6Addr = read(port.join("gids").join(&index)).parse().ok()?;
        (gid.segments()[4..] != [0; 4] || gid.segments()[0] & !0xfe80 != 0)
            .then(|| format!("{index}={gid}"))
    };
    list(port.join("gids")).into_iter().filter_map(describe).collect()
}

/// RoCE names them by GID, software devices have a parent, and the rest share a PCI function.
fn interfaces(device: &Path, port: &Path) -> Vec<String> {
    let by_gid = port.join("gid_attrs/ndevs");
    let mut names: Vec<_> = list(&by_gid).iter().map(|index| read(by_gid.join(index))).collect();
    names.push(read(device.join("parent")));
    names.retain(|name| !name.is_empty());
    if names.is_empty() { list(device.join("device/net")) } else { names }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use std::fs;
    use tempfile::TempDir;

    pub(in crate::doctor) fn tree(files: &[(&str, &str)]) -> TempDir {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path.replace("PORTS", "sys/class/infiniband/mlx5_0/ports"));
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
        root
    }

    pub(in crate::doctor) fn remedies(findings: &[Finding]) -> Vec<&str> {
        findings.iter().filter_map(|finding| finding.remedy.as_deref()).collect()
    }

    #[test]
    fn each_fault_of_a_port_has_its_remedy() {
        let root = tree(&[
            ("PORTS/1/state", "4: ACTIVE"),
            ("PORTS/1/link_layer", "Ethernet"),
            ("PORTS/1/gids/0", "0000:0000:0000:0000:0000:ffff:c000:0201"),
            ("PORTS/1/gids/1", "fe80:0000:0000:0000:0000:0000:0000:0000"),
            ("PORTS/1/gid_attrs/ndevs/0", "net1"),
            ("PORTS/2/state", "1: DOWN"),
            ("PORTS/2/gid_attrs/ndevs/0", "net2"),
            ("PORTS/3/state", "2: INIT"),
            ("PORTS/4/state", "4: ACTIVE"),
            ("PORTS/4/link_layer", "InfiniBand"),
            ("sys/class/net/net1/mtu", "1500"),
            ("dev/infiniband/uverbs0", ""),
        ]);
        let address = IpAddr::from([192, 0, 2, 1]);
        let survey = survey(root.path(), &[("lo", [127, 0, 0, 1].into()), ("net1", address)]);
        assert_eq!(survey.addresses, [address]);
        let expected = [
            "sudo modprobe -a rdma_ucm ib_uverbs",
            "sudo ip link set net1 mtu 4200",
            "sudo ip link set net2 up",
            "sudo systemctl start opensm",
            "sudo modprobe ib_ipoib",
        ];
        assert_eq!(remedies(&survey.findings), expected);
        assert!(survey.findings.iter().any(|one| one.text.ends_with("GIDs 0=::ffff:192.0.2.1")));
    }
}
