//! Guest images: which bytes go where, and how they are started.

mod elf;
mod firmware;
pub(crate) mod limine;
mod linux;
mod media;
mod model;
mod multiboot;
mod open;
mod pe;
mod relocate;
#[cfg(test)]
pub(crate) mod tests;
mod unpack;

pub(crate) use elf::Elf;
pub(crate) use linux::{KERNEL_MAP, SETUP_HEADER, is_bzimage, setup_size};
pub(crate) use model::{Image, Protocol, Segment, Startup, Target, VideoMode, bytes_at};
pub(crate) use open::MAX_FILE;
pub(crate) use pe::is_pe;
pub(crate) use unpack::{unpack, unpack_section};
