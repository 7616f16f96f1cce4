//! The socket options of linux/netfilter_ipv4/ip_tables.h, which IPv6 shares.
#![allow(unsafe_code)]

use std::{
    io,
    os::fd::{AsRawFd, OwnedFd},
};

use kubelane_model::Family;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use super::table::{ALIGNMENT, HOOKS, Image};

/// Packets and bytes.
pub type Counter = [u8; 16];

/// How many entries a table has beyond its policies and its end, and its size in bytes.
pub fn measure(family: Family, table: &str) -> io::Result<(u32, u32)> {
    let (image, size) = describe(family, table)?;
    Ok((image.count.saturating_sub(image.hooks.count_ones() + 1), size))
}

pub fn get(family: Family, table: &str) -> io::Result<Image> {
    let (image, size) = describe(family, table)?;
    let mut entries = aligned(header(table, &[size]));
    let start = entries.len();
    entries.resize(start + size as usize, 0);
    get_option(family, GET_ENTRIES, &mut entries)?;
    entries.drain(..start);
    Ok(Image { entries, ..image })
}

/// Swaps `image` in for a table of `old_count` entries, and returns their last counters.
pub fn replace(
    family: Family,
    table: &str,
    image: &Image,
    old_count: usize,
) -> io::Result<Vec<Counter>> {
    let mut counters = vec![Counter::default(); old_count];
    let sizes = [image.hooks, image.count, image.entries.len() as u32];
    let words = [&sizes[..], &image.starts, &image.policies, &[old_count as u32]].concat();
    let mut request = header(table, &words);
    request.extend(counters.as_mut_ptr().expose_provenance().to_ne_bytes());
    let mut request = aligned(request);
    request.extend(&image.entries);
    // SAFETY: the request points at `counters`, which outlives the call. The kernel writes
    // `old_count` counters there, and refuses if the table has any other number.
    unsafe { set_option(family, SET_REPLACE, &request) }?;
    Ok(counters)
}

pub fn add_counters(family: Family, table: &str, counters: &[Counter]) -> io::Result<()> {
    let mut request = aligned(header(table, &[counters.len() as u32]));
    request.extend(counters.as_flattened());
    // SAFETY: this request holds no pointer.
    unsafe { set_option(family, SET_ADD_COUNTERS, &request) }
}

/// The image without its entries, and their size.
fn describe(family: Family, table: &str) -> io::Result<(Image, u32)> {
    let mut info = header(table, &[0; 3 + 2 * HOOKS]);
    get_option(family, GET_INFO, &mut info)?;
    let (words, _) = info[NAME_BYTES..].as_chunks();
    let word = |index: usize| u32::from_ne_bytes(words[index]);
    let (count, size) = (word(1 + 2 * HOOKS), word(2 + 2 * HOOKS));
    let starts = std::array::from_fn(|hook| word(1 + hook));
    let policies = std::array::from_fn(|hook| word(1 + HOOKS + hook));
    Ok((Image { hooks: word(0), starts, policies, count, entries: Vec::new() }, size))
}

fn header(table: &str, words: &[u32]) -> Vec<u8> {
    let mut bytes = table.as_bytes().to_vec();
    bytes.resize(NAME_BYTES, 0);
    bytes.extend(words.iter().flat_map(|word| word.to_ne_bytes()));
    bytes
}

fn aligned(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
    bytes
}

fn get_option(family: Family, option: i32, buffer: &mut [u8]) -> io::Result<()> {
    let (socket, level) = open(family)?;
    let (data, mut length) = (buffer.as_mut_ptr().cast(), buffer.len() as libc::socklen_t);
    // SAFETY: the kernel writes at most `length` bytes, and `buffer` has that many.
    check(unsafe { libc::getsockopt(socket.as_raw_fd(), level, option, data, &mut length) })
}

/// # Safety
/// Any pointer inside `request` must be valid for what the kernel writes through it.
unsafe fn set_option(family: Family, option: i32, request: &[u8]) -> io::Result<()> {
    let (socket, level) = open(family)?;
    let (data, length) = (request.as_ptr().cast(), request.len() as libc::socklen_t);
    // SAFETY: the kernel reads at most `length` bytes; the caller answers for the rest.
    check(unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, data, length) })
}

/// Any socket of the family will do, and this kind needs no `CAP_NET_RAW`.
fn open(family: Family) -> io::Result<(OwnedFd, i32)> {
    let (domain, level) = match family {
        Family::V4 => (AddressFamily::INET, libc::IPPROTO_IP),
        Family::V6 => (AddressFamily::INET6, libc::IPPROTO_IPV6),
    };
    Ok((socket_with(domain, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?, level))
}

fn check(status: i32) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

const NAME_BYTES: usize = 32;
const GET_INFO: i32 = 64;
const GET_ENTRIES: i32 = 65;
const SET_REPLACE: i32 = 64;
const SET_ADD_COUNTERS: i32 = 65;
