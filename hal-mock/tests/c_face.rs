//! The shared library as a C program meets it. Signatures and numbers are spelled out here, not
//! taken from the HAL, so that a mistake shared by the HAL and the mock shows.
#![allow(unsafe_code, clippy::undocumented_unsafe_blocks, clippy::unwrap_used)]

use std::path::Path;
use std::process::Command;
use std::sync::{OnceLock, mpsc};
use std::time::Duration;

use libloading::Library;
use npu_hal::Severity;
use npu_hal_mock::{CATALOGUE, Effect, Machine, Presence, Process, Trouble};

struct Dcmi {
    library: &'static Library,
    machine: Machine,
    _dir: tempfile::TempDir,
}

macro_rules! call {
    ($library:expr, $name:ident($($value:expr => $type:ty),*)) => {
        unsafe {
            let function = $library.get::<unsafe extern "C" fn($($type),*) -> i32>(stringify!($name));
            function.unwrap()($($value),*)
        }
    };
}

fn load(path: &Path) -> &'static Library {
    Box::leak(Box::new(unsafe { Library::new(path) }.unwrap()))
}

impl Dcmi {
    /// Each copy of the file is a library of its own, with its own statics.
    fn new(model: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let yaml = CATALOGUE.iter().find(|(name, _)| *name == model).unwrap().1;
        let machine = Machine::create(dir.path(), yaml).unwrap();
        let built = std::env::current_exe().unwrap().with_file_name("libnpu_hal_mock.so");
        Self { library: load(&machine.install_library(&built).unwrap()), machine, _dir: dir }
    }

    fn init(&self) {
        assert_eq!(call!(self.library, dcmi_init()), 0);
    }

    fn cards(&self) -> Vec<i32> {
        let (mut count, mut list) = (0, [0; 64]);
        let status = call!(self.library, dcmi_get_card_list(
            &mut count => *mut i32, list.as_mut_ptr() => *mut i32, 64 => i32));
        assert_eq!(status, 0);
        list[..count as usize].to_vec()
    }

    fn health(&self, card: i32, chip: i32) -> (i32, u32) {
        let mut health = 0;
        let status = call!(self.library, dcmi_get_device_health(
            card => i32, chip => i32, &mut health => *mut u32));
        (status, health)
    }

    fn codes(&self, card: i32, room: u32) -> (i32, Vec<u32>) {
        let (mut count, mut list) = (0, [0; 128]);
        let status = call!(self.library, dcmi_get_device_errorcode_v2(
            card => i32, 0 => i32, &mut count => *mut i32, list.as_mut_ptr() => *mut u32, room => u32));
        (status, list[..count as usize].to_vec())
    }

    fn subscribe(&self, filter: [u64; 6], handler: Handler) -> i32 {
        call!(self.library, dcmi_subscribe_fault_event(
            -1 => i32, -1 => i32, Filter(filter) => Filter, handler => Handler))
    }

    /// The status, the number and the group.
    fn create(&self, card: i32, number: u32, template: &str) -> (i32, u32, u32) {
        let (mut order, mut out) = ([0u8; 104], [0u32; 13]);
        order[..4].copy_from_slice(&number.to_ne_bytes());
        order[4..8].fill(0xFF);
        order[8..][..template.len()].copy_from_slice(template.as_bytes());
        let order = Aligned(order);
        let status = call!(self.library, dcmi_create_vdevice(
            card => i32, 0 => i32, &order => *const Aligned<104>, out.as_mut_ptr() => *mut u32));
        (status, out[0], out[4])
    }

    fn destroy(&self, card: i32, number: u32) -> i32 {
        call!(self.library, dcmi_set_destroy_vdevice(card => i32, 0 => i32, number => u32))
    }

    fn vnpu_info<const N: usize>(&self, card: i32, sub: u32, number: u32) -> Aligned<N> {
        let (mut out, mut size) = (Aligned([0; N]), N as u32);
        out.0[..4].copy_from_slice(&number.to_ne_bytes());
        let status = call!(self.library, dcmi_get_device_info(card => i32, 0 => i32, 52 => i32,
            sub => u32, &mut out => *mut Aligned<N>, &mut size => *mut u32));
        assert_eq!(status, 0);
        out
    }

    fn vnpus(&self, card: i32) -> Vec<u32> {
        let total = self.vnpu_info::<360>(card, 1, 0);
        (1..=total.word(0) as usize).map(|at| total.word(4 * at)).collect()
    }

    fn logical_ids(&self, card: i32) -> Vec<i32> {
        let mut count = 0;
        call!(self.library, dcmi_get_device_num_in_card(card => i32, &mut count => *mut i32));
        let logical = |chip| {
            let mut id = -1;
            call!(self.library, dcmi_get_device_logic_id(&mut id => *mut i32, card => i32, chip => i32));
            id
        };
        (0..count).map(logical).collect()
    }

    fn off_bus(&self) -> Vec<u32> {
        let chips = self.machine.state().unwrap().chips.into_iter();
        chips.filter(|(_, chip)| chip.off_bus).map(|(id, _)| id).collect()
    }

    fn fail(&self, call: &str, status: i32) {
        let trouble = Trouble { chip: None, call: Some(call.into()), effect: Effect::Fail(status) };
        self.machine.trouble(trouble).unwrap();
    }

    fn set(&self, chip: u32, presence: Presence) {
        self.machine.update_chip(chip, |chip| chip.presence = presence).unwrap();
    }
}

#[repr(C, align(8))]
struct Aligned<const N: usize>([u8; N]);

impl<const N: usize> Aligned<N> {
    fn word(&self, offset: usize) -> u32 {
        u32::from_ne_bytes(self.0[offset..][..4].try_into().unwrap())
    }
}

#[repr(C)]
struct Filter([u64; 6]);
type Handler = Option<extern "C" fn(&[u8; 360])>;

#[test]
fn the_chip_table_is_built_at_init_and_only_then() {
    let dcmi = Dcmi::new("atlas-300i-pro");
    dcmi.set(2, Presence::Unlisted);
    dcmi.init();
    assert_eq!(dcmi.cards(), [1, 6, 7]);
    dcmi.set(2, Presence::Up);
    assert_eq!(dcmi.cards(), [1, 6, 7]);
    assert_eq!(dcmi.health(2, 0).0, -8001);

    dcmi.init();
    assert_eq!(dcmi.cards(), [1, 2, 6, 7]);
    let (mut logical, mut physical) = (0, 0);
    call!(dcmi.library, dcmi_get_device_logic_id(&mut logical => *mut i32, 7 => i32, 0 => i32));
    call!(dcmi.library, dcmi_get_device_phyid_from_logicid(3 => u32, &mut physical => *mut u32));
    assert_eq!((logical, physical), (3, 5));
}

#[test]
fn each_family_leaves_out_a_chip_that_is_not_ready_in_its_own_way() {
    let without = |model, chip, single_die| {
        let dcmi = Dcmi::new(model);
        dcmi.machine.update(|state| state.dies_independent = single_die).unwrap();
        dcmi.set(chip, Presence::NotReady);
        dcmi.init();
        dcmi
    };
    let server = without("atlas-800t-a2", 2, false);
    assert_eq!((server.cards(), server.logical_ids(3)), (vec![-1, 0, 1, 3, 4, 5, 6, 7], vec![3]));
    assert_eq!(without("atlas-900-a3", 4, false).cards(), [-1, 0, 1, 3, 4, 5, 6, 7]);
    assert_eq!(without("atlas-900-a3", 4, true).logical_ids(2), [0, 5]);
    assert_eq!(without("atlas-900-a3", 5, true).logical_ids(2), [0, 4]);
    let duo = without("atlas-300i-duo", 2, false);
    assert_eq!((duo.cards(), duo.logical_ids(224)), (vec![7, 224, 1536], vec![3]));

    let dcmi = Dcmi::new("atlas-350");
    dcmi.set(2, Presence::NotReady);
    assert_eq!(call!(dcmi.library, dcmiv2_init()), 0);
    let (mut count, mut list) = (0, [-1; 64]);
    call!(dcmi.library, dcmiv2_get_device_list(
        list.as_mut_ptr() => *mut i32, &mut count => *mut i32, 64 => i32));
    assert_eq!(list[..count as usize], [0, 1, 3, 4, 5, 6, 7]);
}

#[test]
fn an_a3_reset_hits_logical_id_0_in_place_of_an_unlisted_die() {
    let dcmi = Dcmi::new("atlas-900-a3");
    dcmi.machine.update(|state| state.dies_independent = true).unwrap();
    dcmi.set(4, Presence::NotReady);
    dcmi.init();
    assert_eq!(call!(dcmi.library, dcmi_set_device_reset(2 => i32, 0 => i32, 1 => i32)), 0);
    assert_eq!(dcmi.machine.state().unwrap().resets[0].chips, [0, 5, 12, 13]);
}

#[test]
fn a_pre_reset_takes_four_dies_off_the_bus_until_a_rescan() {
    let dcmi = Dcmi::new("atlas-900-a3");
    let rescan = || call!(dcmi.library, dcmi_set_device_rescan(1 => i32, 0 => i32));
    let pre_reset = || call!(dcmi.library, dcmi_set_device_pre_reset(1 => i32, 0 => i32));
    dcmi.init();
    assert_eq!((pre_reset(), dcmi.off_bus()), (0, vec![2, 3, 10, 11]));
    assert_eq!(dcmi.health(5, 1).0, -8012);
    assert_eq!((rescan(), dcmi.off_bus()), (0, vec![]));

    assert_eq!(pre_reset(), 0);
    dcmi.init();
    assert_eq!(rescan(), -8001, "a later process has no address for the card");
    assert_eq!(call!(dcmi.library, dsmi_hot_reset_atomic(10 => i32, 6 => i32)), 0);
    assert_eq!(dcmi.off_bus(), [2, 3, 11]);
}

#[test]
fn a_950_fails_its_health_call_with_its_mcu_and_can_retry_an_early_subscription() {
    extern "C" fn ignore(_: &[u8; 360]) {}
    let dcmi = Dcmi::new("atlas-850");
    let mut value = 0;
    assert_eq!(call!(dcmi.library, dcmiv2_init()), 0);
    dcmi.fail("mcu", -8006);
    assert_eq!(
        call!(dcmi.library, dcmiv2_get_device_health(0 => i32, &mut value => *mut i32)),
        -8006
    );
    assert_eq!(
        call!(dcmi.library, dcmiv2_get_device_temperature(0 => i32, &mut value => *mut i32)),
        0
    );

    let subscribe = || {
        call!(dcmi.library, dcmiv2_subscribe_fault_event(
            -1 => i32, Filter([0; 6]) => Filter, Some(ignore) => Handler))
    };
    dcmi.fail("die_id", -8010);
    assert_eq!(subscribe(), -8010);
    dcmi.machine.mend(None).unwrap();
    assert_eq!(subscribe(), 0);
}

#[test]
fn failures_have_the_real_codes() {
    let dcmi = Dcmi::new("atlas-800t-a2");
    assert_eq!(call!(dcmi.library, dcmiv2_init()), -8255);
    dcmi.init();
    dcmi.set(1, Presence::NotReady);
    dcmi.set(2, Presence::Absent);
    dcmi.machine.raise(3, 0x80E0_1801, Severity::Major, false).unwrap();
    dcmi.machine.raise(3, 0x80E1_8402, Severity::Critical, false).unwrap();

    assert_eq!(dcmi.health(0, 1).0, -8001);
    assert_eq!(dcmi.health(1, 0).0, -8012);
    assert_eq!(dcmi.codes(1, 128).0, -8005);
    assert_eq!(dcmi.health(2, 0), (0, 0xFFFF_FFFF));
    assert_eq!(dcmi.health(3, 0), (0, 3));
    assert_eq!(dcmi.codes(3, 128), (0, vec![0x80E0_1801, 0x80E1_8402]));
    assert_eq!(dcmi.codes(3, 1).0, -8001);
}

#[test]
fn a_950_refuses_the_old_interface() {
    let dcmi = Dcmi::new("atlas-850");
    assert_eq!(call!(dcmi.library, dcmi_init()), -8255);
    assert_eq!(call!(dcmi.library, dcmiv2_init()), 0);
    assert_eq!(dcmi.health(0, 0).0, -8255);
    let (mut count, mut list) = (0, [-1; 64]);
    call!(dcmi.library, dcmiv2_get_device_list(
        list.as_mut_ptr() => *mut i32, &mut count => *mut i32, 64 => i32));
    assert_eq!(list[..count as usize], [0, 1, 2, 3, 4, 5, 6, 7]);
}

#[test]
fn the_process_call_writes_64_entries_unasked() {
    let dcmi = Dcmi::new("atlas-800t-a2");
    dcmi.init();
    let processes = (1..=70).map(|pid| Process { pid, memory_mb: 2, busy: false }).collect();
    dcmi.machine.update_chip(0, |chip| chip.processes = processes).unwrap();
    let (mut count, mut list) = (0, [[0u64; 2]; 1024]);
    call!(dcmi.library, dcmi_get_device_resource_info(
        0 => i32, 0 => i32, list.as_mut_ptr() => *mut [u64; 2], &mut count => *mut i32));
    assert_eq!((count, list[63][0] as i32, list[63][1], list[64][1]), (64, 64, 2 << 20, 0));
}

#[test]
fn one_subscription_gets_filtered_events_by_logical_id() {
    static EVENTS: OnceLock<mpsc::Sender<[u8; 360]>> = OnceLock::new();
    extern "C" fn handle(event: &[u8; 360]) {
        EVENTS.get().unwrap().send(*event).unwrap();
    }
    let (sender, events) = mpsc::channel();
    EVENTS.set(sender).unwrap();
    let dcmi = Dcmi::new("atlas-300i-pro");
    dcmi.init();
    dcmi.machine.raise(0, 0xBEEF, Severity::Major, true).unwrap();

    let only_beef = [1, 0xBEEF, 0, 0, 0, 0];
    assert_eq!(dcmi.subscribe(only_beef, None), -8001);
    assert_eq!(dcmi.subscribe(only_beef, Some(handle)), 0);
    assert_eq!(dcmi.subscribe(only_beef, Some(handle)), -8020);
    dcmi.machine.raise(3, 0xF00D, Severity::Major, true).unwrap();
    dcmi.machine.raise(5, 0xBEEF, Severity::Critical, true).unwrap();

    let event = events.recv_timeout(Duration::from_secs(30)).unwrap();
    assert_eq!(event[8..14], [0xEF, 0xBE, 0, 0, 3, 0], "code, then logical id");
    assert_eq!(event[18..20], [3, 1], "severity, then assertion");
}

#[test]
fn a_refused_subscription_cannot_be_retried() {
    extern "C" fn ignore(_: &[u8; 360]) {}
    let dcmi = Dcmi::new("atlas-800t-a2");
    dcmi.init();
    dcmi.fail("subscribe", -8009);
    assert_eq!(dcmi.subscribe([0; 6], Some(ignore)), -8009);
    dcmi.machine.mend(None).unwrap();
    assert_eq!(dcmi.subscribe([0; 6], Some(ignore)), -8020);
}

#[test]
fn vnpus_have_the_drivers_layouts_and_limits() {
    let dcmi = Dcmi::new("atlas-300i-pro");
    dcmi.init();
    let node = dcmi.machine.host_root().join("dev/vdavinci147");
    assert_eq!(dcmi.create(2, 0xFFFF_FFFF, "vir04"), (0, 132, 0));
    assert_eq!(dcmi.create(2, 147, "vir02_1c"), (0, 147, 1));
    for (number, template) in [(147, "vir01"), (148, "vir01"), (133, "vir08"), (133, "vir04_3c")] {
        assert_eq!(dcmi.create(2, number, template).0, -8001, "{number} {template}");
    }
    assert_eq!((dcmi.vnpus(2), dcmi.vnpus(1), node.exists()), (vec![132, 147], vec![], true));
    assert_eq!(dcmi.vnpu_info::<224>(2, 2, 0).word(72), 2f32.to_bits(), "free cores");

    dcmi.machine.use_vnpu(2, 147, true).unwrap();
    let vnpu = dcmi.vnpu_info::<264>(2, 0, 147);
    assert_eq!(&vnpu.0[8..17], b"vir02_1c\0");
    let fields = [28, 36, 112, 136].map(|offset| vnpu.word(offset));
    assert_eq!(fields, [1, 1, 2f32.to_bits(), 6144], "in use, group, cores, MB");
    let activity = dcmi.vnpu_info::<264>(2, 5, 147);
    assert_eq!([172, 176, 184].map(|offset| activity.word(offset)), [80, 6144 << 10, 1536 << 10]);

    assert_eq!((dcmi.destroy(2, 147), dcmi.destroy(2, 133)), (-8001, -8008));
    dcmi.machine.use_vnpu(2, 147, false).unwrap();
    assert_eq!((dcmi.destroy(2, 65535), dcmi.vnpus(2), node.exists()), (0, vec![], false));
}

#[test]
fn a_reset_loses_vnpus_and_so_does_a_reboot_unless_they_are_kept() {
    let dcmi = Dcmi::new("atlas-300v");
    dcmi.init();
    dcmi.machine
        .update(|state| (state.boot_time, state.keeps_vnpus) = (Duration::ZERO, true))
        .unwrap();
    assert_eq!((dcmi.create(2, 100, "vir01").0, dcmi.create(6, 116, "vir01").0), (0, 0));
    assert_eq!(call!(dcmi.library, dcmi_set_device_reset(2 => i32, 0 => i32, 1 => i32)), 0);
    dcmi.machine.reboot().unwrap();
    assert_eq!((dcmi.vnpus(2), dcmi.vnpus(6)), (vec![], vec![116]));
    dcmi.machine.update(|state| state.keeps_vnpus = false).unwrap();
    dcmi.machine.reboot().unwrap();
    assert_eq!(dcmi.vnpus(6), [0; 0]);
}

#[test]
fn a_call_can_hang_or_fail_after_it_has_taken_effect() {
    let dcmi = Dcmi::new("atlas-800t-a2");
    dcmi.init();
    for (call, effect) in [("create", Effect::HangAfter), ("destroy", Effect::FailAfter(-8006))] {
        dcmi.machine.trouble(Trouble { chip: Some(0), call: Some(call.into()), effect }).unwrap();
    }
    std::thread::scope(|scope| {
        let making = scope.spawn(|| dcmi.create(0, 100, "vir05_1c_16g").0);
        while dcmi.vnpus(0).is_empty() && !making.is_finished() {
            std::thread::yield_now();
        }
        let seen = (dcmi.destroy(0, 100), dcmi.vnpus(0), making.is_finished());
        dcmi.machine.mend(None).unwrap();
        assert_eq!((seen, making.join().unwrap()), ((-8006, vec![], false), 0));
    });
}

/// Runs again as each container in turn: the first holds its claim while it starts the others.
#[test]
fn an_ordinary_container_claims_the_chips_that_it_lists() {
    let rerun = |library: &Path, container: Option<&str>, step: &str| {
        // Cargo's runner, such as qemu, is needed for this process too.
        let runner = std::env::var("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER");
        let runner = runner.ok().filter(|_| cfg!(target_arch = "aarch64")).unwrap_or_default();
        let mut command = Command::new("env");
        command.args(runner.split_whitespace()).arg(std::env::current_exe().unwrap());
        command.args(["--exact", "an_ordinary_container_claims_the_chips_that_it_lists"]);
        command.env("LIBRARY", library).env("STEP", step).env_remove("NPU_MOCK_CONTAINER");
        command.envs(container.map(|name| ("NPU_MOCK_CONTAINER", name)));
        let output = command.output().unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(report.contains("ok. 1 passed"), "{container:?} {step}: {report}");
    };
    let (Ok(library), Ok(step)) = (std::env::var("LIBRARY"), std::env::var("STEP")) else {
        let dcmi = Dcmi::new("atlas-800t-a2");
        let library =
            dcmi.machine.host_root().join("usr/local/Ascend/driver/lib64/driver/libdcmi.so");
        rerun(&library, Some("first"), "hold");
        rerun(&library, Some("second"), "succeed");
        dcmi.init();
        for card in 0..8 {
            call!(dcmi.library, dcmi_set_device_share_enable(card => i32, 0 => i32, 1 => i32));
        }
        return rerun(&library, Some("first"), "share");
    };
    let library = Path::new(&library);
    assert_eq!(call!(load(library), dcmi_init()), if step == "refused" { -8020 } else { 0 });
    if step == "share" {
        rerun(library, Some("second"), "succeed");
    }
    if step == "hold" {
        rerun(library, Some("second"), "refused");
        rerun(library, Some("first"), "succeed");
        rerun(library, None, "succeed");
    }
}

#[test]
fn wear_and_lanes_have_the_drivers_layouts() {
    #[derive(Clone, Copy)]
    #[repr(C)]
    struct Kind(i32, i32);

    let dcmi = Dcmi::new("atlas-800t-a2");
    dcmi.init();
    dcmi.machine.update_chip(3, |chip| chip.wear.retire_pages(70, Some(9))).unwrap();
    dcmi.machine.update_chip(3, |chip| chip.links.damage.hccs_lanes.insert(5, 2)).unwrap();

    // Room for 65 packed records of 28 bytes.
    let (mut count, mut records) = (0, Aligned([0; 1820]));
    let status = call!(dcmi.library, dcmi_get_multi_ecc_record_info_v2(3 => i32, 0 => i32,
        Kind(2, 2) => Kind, &mut count => *mut u32, &mut records => *mut Aligned<1820>));
    assert_eq!((status, count), (0, 70), "the count is not clamped");
    let bank = |index: usize| records.word(28 * index + 16);
    assert_eq!([0, 63, 64].map(bank), [9, 9, 0], "64 records are written");

    let (mut lanes, mut size) = (Aligned([0; 132]), 132);
    let status = call!(dcmi.library, dcmi_get_device_info(3 => i32, 0 => i32, 16 => i32, 1 => u32,
        &mut lanes => *mut Aligned<132>, &mut size => *mut u32));
    // Link 0 is not in use, so link 5 has the fifth word.
    assert_eq!((status, [0, 4, 20].map(|offset| lanes.word(offset))), (0, [0xFE, 0x41F, 0x607]));
}
