fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let names = [
        "device_plugin",
        "dra",
        "dra_health",
        "plugin_registration",
        "pod_resources",
        "containerd",
        "containerd_namespaces",
        "containerd_snapshots",
        "containerd_tasks",
        "cri",
        "cri_v1alpha2",
        "isula",
    ];
    let protos = protox::compile(names.map(|name| format!("{name}.proto")), ["proto"])?;
    tonic_prost_build::configure().build_transport(false).btree_map(".").compile_fds(protos)?;
    Ok(())
}
