//! The image that the agent and the jobs run in. It is built once, and every lab loads it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use crate::lab::{Lab, node_lab, stdout};
use crate::node::{BINARY, built};

pub const IMAGE: &str = concat!("npu-agent:", env!("CARGO_PKG_VERSION"));

/// Fills `rootfs` with busybox, the programs in `$@` and the libraries that they load.
const FILL_ROOT: &str = r#"
    mkdir -p rootfs/{bin,run,tmp}
    cp "$(command -v busybox)" "$@" rootfs/bin/
    strip rootfs/bin/npu-agent
    PATH=$PATH:/usr/sbin chroot rootfs /bin/busybox --install -s /bin
    ldd "$@" | grep -oP '\s\K/\S+' | sort -u | xargs cp -L --parents -t rootfs
"#;

static ARCHIVE: LazyLock<PathBuf> = LazyLock::new(build);

fn build() -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let scratch = tempfile::tempdir_in(folder).unwrap();
    let mut fill = Command::new("bash");
    fill.args(["-euo", "pipefail", "-c", FILL_ROOT, "bash", BINARY]);
    fill.arg(built("examples/list_chips")).arg("/usr/bin/flock");
    let mut pack = node_lab();
    pack.args(["pack", "image.tar", IMAGE, "rootfs"]);
    for mut command in [fill, pack] {
        stdout(command.current_dir(&scratch).output().unwrap()).unwrap();
    }
    // Renamed into place, because another run of these tests may be reading the last archive.
    let archive = folder.join("image.tar");
    fs::rename(scratch.path().join("image.tar"), &archive).unwrap();
    archive
}

pub fn load(lab: &Lab) {
    lab.sh(&format!("ctr images import '{}'", ARCHIVE.display()));
}

/// Loads the image under `name`, with the files that a test has put in the lab's `rootfs` folder.
pub fn load_with_extra_files(lab: &Lab, name: &str) {
    load_changed(lab, name, "true");
}

/// Loads the image under `name`, with another build of the agent in it.
pub fn load_with_agent(lab: &Lab, name: &str, binary: &str) {
    load_changed(lab, name, &format!("strip -o rootfs/bin/npu-agent '{binary}'"));
}

/// The shell command `change` runs once the image is unpacked in `rootfs`.
fn load_changed(lab: &Lab, name: &str, change: &str) {
    lab.sh(&format!(
        "mkdir -p rootfs
         tar -xOf '{}' layer.tar | tar -xC rootfs
         {change}",
        ARCHIVE.display()
    ));
    lab.control("image", &[name, "rootfs"]);
    fs::remove_dir_all(lab.scratch("rootfs")).unwrap();
}
