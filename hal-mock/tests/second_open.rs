//! A second `open` would initialise a library while the first one's threads are calling it.
#![allow(clippy::unwrap_used)]

use npu_hal::ascend::Ascend;
use npu_hal::ascend::switches::Switches;
use npu_hal::{Backend, Host};
use npu_hal_mock::{CATALOGUE, Machine};

#[test]
fn each_library_opens_once_and_a_failed_try_does_not_count() {
    let dir = tempfile::tempdir().unwrap();
    let yaml = CATALOGUE.iter().find(|(name, _)| *name == "atlas-9000-a3").unwrap().1;
    let machine = Machine::create(dir.path(), yaml).unwrap();
    let built = std::env::current_exe().unwrap().with_file_name("libnpu_hal_mock.so");
    let (library, absent) = (machine.install_library(&built).unwrap(), dir.path().join("absent"));
    let open = |path| Ascend::open(Host::new(machine.host_root()), Some(path));

    assert!(open(&absent).is_err());
    let results = std::thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(|| open(&library))).map(|thread| thread.join().unwrap())
    });
    let (opened, refused): (Vec<_>, Vec<_>) = results.into_iter().partition(Result::is_ok);
    assert_eq!(opened.len(), 1);
    for error in refused.into_iter().filter_map(Result::err) {
        assert!(error.to_string().contains("already open"), "{error}");
    }
    assert_eq!(opened[0].as_ref().unwrap().list().slots.len(), 8);

    assert!(Switches::open(absent.clone()).is_err());
    let switches = Switches::open(library.clone()).unwrap();
    let error = Switches::open(library.clone()).err().unwrap();
    assert!(error.to_string().contains("already open"), "{error}");
    assert!(switches.faults().unwrap().is_empty());
}
