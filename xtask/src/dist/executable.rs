//! Refuses a binary that would not start in its image.

use anyhow::{Result, bail, ensure};
use object::{
    Architecture, Endianness, File, Object, ObjectKind,
    elf::PT_INTERP,
    read::{elf::ElfFile64, pe::PeFile64},
};

use super::Target;

pub fn check(program: &[u8], target: Target) -> Result<()> {
    let file = File::parse(program);
    let file = match (&file, target.is_windows()) {
        (Ok(file @ File::Elf64(elf)), false) => check_static(elf).map(|()| file)?,
        (Ok(file @ File::Pe64(pe)), true) => check_imports(pe).map(|()| file)?,
        (_, false) => bail!("it is not a 64-bit Linux program"),
        (_, true) => bail!("it is not a 64-bit Windows program"),
    };
    let found = match file.architecture() {
        Architecture::X86_64 => "amd64".into(),
        Architecture::Aarch64 => "arm64".into(),
        other => format!("{other:?}"),
    };
    ensure!(found == target.architecture, "it is built for {found}");
    Ok(())
}

fn check_static(elf: &ElfFile64<Endianness>) -> Result<()> {
    let mut segments = elf.elf_program_headers().iter();
    ensure!(
        !segments.any(|segment| segment.p_type.get(elf.endian()) == PT_INTERP),
        "it is dynamically linked; build it with RUSTFLAGS='{}'",
        crate::release::STATIC
    );
    ensure!(elf.entry() != 0, "it is a library or an object file, not a program");
    Ok(())
}

fn check_imports(pe: &PeFile64) -> Result<()> {
    ensure!(pe.kind() == ObjectKind::Executable, "it is a library, not a program");
    for import in pe.imports()? {
        let library = String::from_utf8_lossy(import.library()).to_lowercase();
        ensure!(
            !RUNTIMES.iter().any(|start| library.starts_with(start)),
            "it needs {library}, which is no part of Windows"
        );
    }
    Ok(())
}

/// How the DLLs of MinGW, Visual C++ and Rust begin.
const RUNTIMES: [&str; 4] = ["lib", "vcruntime", "msvcp1", "std-"];

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::{fs, process::Command};

    use super::*;

    #[test]
    fn only_a_static_program_for_the_right_processor_ships_for_linux() {
        let native = Target::native().unwrap();
        let other = Target::ALL.into_iter().find(|t| t.architecture != native.architecture);
        let build = |flags: &[&str]| compile("cc", "int main() {}", flags).unwrap();
        let program = build(&["-static"]);
        check(&program, native).unwrap();
        refuses(&program, other.unwrap(), &format!("built for {}", native.architecture));
        refuses(&program, Target::WINDOWS, "not a 64-bit Windows program");
        refuses(&build(&[]), native, "dynamically linked");
        refuses(&build(&["-c"]), native, "not a program");
        for broken in [&b""[..], b"#!/bin/sh\n", &program[..program.len() / 2]] {
            refuses(broken, native, "not a 64-bit Linux program");
        }
    }

    #[test]
    fn a_windows_program_may_need_no_dll_of_mingw() {
        let source = "void _Unwind_Resume(void *); int main() { _Unwind_Resume(0); }";
        let build = |flag| compile("x86_64-w64-mingw32-gcc", source, &[flag]);
        let Some(program) = build("-static-libgcc") else {
            return println!("SKIPPED the check of Windows programs: MinGW is not installed");
        };
        check(&program, Target::WINDOWS).unwrap();
        refuses(&program, Target::native().unwrap(), "not a 64-bit Linux program");
        refuses(&build("-shared-libgcc").unwrap(), Target::WINDOWS, "needs libgcc_s_seh-1.dll");
        refuses(&build("-shared").unwrap(), Target::WINDOWS, "not a program");
    }

    #[track_caller]
    fn refuses(program: &[u8], target: Target, complaint: &str) {
        let error = check(program, target).unwrap_err().to_string();
        assert!(error.contains(complaint), "{error}");
    }

    /// None if there is no such compiler.
    fn compile(compiler: &str, source: &str, flags: &[&str]) -> Option<Vec<u8>> {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("main.c"), source).unwrap();
        let mut command = Command::new(compiler);
        command.args(["main.c", "-o", "main.exe"]).args(flags).current_dir(&folder);
        assert!(command.status().ok()?.success());
        Some(fs::read(folder.path().join("main.exe")).unwrap())
    }
}
