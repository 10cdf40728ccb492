//! The two machines: which devices each has, at which addresses, and the tables that tell the guest of them.

pub(super) mod acpi;
mod firmware;
mod micro;
pub(super) mod mp_table;
mod parts;
pub(super) mod pc;
mod setup_rom;
#[cfg(test)]
mod tests;

pub(crate) use self::parts::Devices;
pub(super) use self::parts::Wiring;
pub(crate) use self::pc::share_tag;
use super::Layout;
use crate::config::{Guest, Machine};
use crate::error::Result;
use crate::image::Image;

pub(super) fn build(guest: &Guest, image: &Image, layout: &Layout, wiring: Wiring) -> Result<Devices> {
    match layout.machine {
        Machine::Micro => micro::build(guest, &wiring),
        Machine::Pc => pc::build(guest, image, layout, wiring),
    }
}
