//! What this host can do, and how much of it the tests ask for.

use std::sync::LazyLock;

use serde::Deserialize;

use super::{Process, guestflow};

/// The findings of `guestflow doctor`.
#[derive(Deserialize, Default)]
#[serde(default)]
pub struct Host {
    pub kvm: bool,
    pub hardware_breakpoints: bool,
    pub hardware_breakpoints_ring3: bool,
    pub emulates_ring0: bool,
}

pub fn host() -> &'static Host {
    static HOST: LazyLock<Host> = LazyLock::new(|| {
        let doctor = Process::start(guestflow().args(["doctor", "--json"])).finish();
        serde_json::from_str(&doctor.stdout).unwrap_or_else(|error| panic!("doctor --json: {error}\n{doctor}"))
    });
    &HOST
}

/// The rig that GUESTFLOW_RIG names for `guestflow run` alone, so that reading a large recording is not emulated too.
pub fn rig() -> Option<std::ffi::OsString> {
    std::env::var_os("GUESTFLOW_RIG")
}

/// `count` at the percentage that GUESTFLOW_SCALE gives, as `SCALED` is in the guests.
pub fn scaled(count: u64) -> u64 {
    let percent = std::env::var("GUESTFLOW_SCALE").map_or(100, |text| text.parse().expect("GUESTFLOW_SCALE"));
    (count * percent).div_ceil(100)
}
