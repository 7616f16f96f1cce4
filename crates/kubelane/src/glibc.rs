//! Settings of the C library.
#![allow(unsafe_code)]

/// Call it before any thread starts.
pub fn prepare() {
    keep_the_heap_small();
    #[cfg(target_feature = "crt-static")]
    resolve_names_without_modules();
}

/// One thread should reuse what another freed, and a table that was outgrown should go back to the
/// system. By default each thread has its own heap, which soon keeps large blocks too.
fn keep_the_heap_small() {
    let settings = [
        (libc::M_ARENA_MAX, 1),
        (libc::M_MMAP_THRESHOLD, 512 << 10),
        (libc::M_TRIM_THRESHOLD, 2 << 20),
    ];
    for (setting, value) in settings {
        // SAFETY: it takes no pointer, and no other thread is allocating.
        unsafe { libc::mallopt(setting, value) };
    }
}

/// The modules that the host's nsswitch.conf names belong to the host's glibc, not to the one that
/// was linked in, and can crash it.
#[cfg(target_feature = "crt-static")]
fn resolve_names_without_modules() {
    use libc::{c_char, c_int};

    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
    }
    // SAFETY: both strings end in NUL and live for ever, and no lookup can be under way.
    unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
}
