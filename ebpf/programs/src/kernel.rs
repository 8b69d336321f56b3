//! Reading kernel objects. Rust has no CO-RE, so the loader supplies each field's offset as a
//! read-only global; the verifier sees them as constants, and checks each access against BTF.

use core::ptr::read_volatile;

use agent_run_matcher::event::Offsets;
use aya_ebpf::helpers::bpf_probe_read_kernel;

#[unsafe(no_mangle)]
// SAFETY: `Offsets` is plain integers.
static OFFSETS: Offsets = unsafe { core::mem::zeroed() };

macro_rules! offset {
    ($field:ident) => {
        // SAFETY: a static is always readable. Volatile keeps the compiler from assuming zero.
        u64::from(unsafe { read_volatile(&raw const OFFSETS.$field) })
    };
}

/// The field at `offset` in the kernel object at `object`.
#[inline(always)]
fn field<T: Copy>(object: u64, offset: u64) -> T {
    // SAFETY: the verifier refuses the program unless this is a field of the object's type.
    unsafe { read_volatile((object + offset) as *const T) }
}

#[derive(Clone, Copy)]
pub struct File(u64);

impl File {
    const FMODE_WRITE: u32 = 0x2;
    const FMODE_EXEC: u32 = 0x20;
    const MNT_INTERNAL: u32 = 0x4000;
    const S_IFMT: u16 = 0o170_000;
    const S_IFDIR: u16 = 0o040_000;
    const S_IFREG: u16 = 0o100_000;

    #[inline(always)]
    pub fn new(pointer: u64) -> File {
        File(pointer)
    }

    #[inline(always)]
    pub fn is_null(self) -> bool {
        self.0 == 0
    }

    /// The address of the file's `struct path`: a mount, then a dentry.
    #[inline(always)]
    pub fn path(self) -> u64 {
        self.0 + offset!(file_path)
    }

    #[inline(always)]
    pub fn opened_to_write(self) -> bool {
        field::<u32>(self.0, offset!(file_mode)) & File::FMODE_WRITE != 0
    }

    #[inline(always)]
    pub fn opened_to_execute(self) -> bool {
        field::<u32>(self.0, offset!(file_flags)) & File::FMODE_EXEC != 0
    }

    #[inline(always)]
    fn mode(self) -> u16 {
        field(field(self.0, offset!(file_inode)), offset!(inode_mode))
    }

    #[inline(always)]
    pub fn is_directory(self) -> bool {
        self.mode() & File::S_IFMT == File::S_IFDIR
    }

    #[inline(always)]
    pub fn is_program(self) -> bool {
        let mode = self.mode();
        mode & File::S_IFMT == File::S_IFREG && mode & 0o111 != 0
    }

    /// Pipes, memfds and message queues live on mounts that no path leads to.
    #[inline(always)]
    pub fn has_no_path(self) -> bool {
        field::<u32>(field(self.path(), 0), offset!(mount_flags)) & File::MNT_INTERNAL != 0
    }

    /// Whether overlayfs has opened it in one of its layers, for a file that was judged by its own path.
    #[inline(always)]
    pub fn is_in_a_layer(self) -> bool {
        const MNT_NS_INTERNAL: i64 = -22;
        // SAFETY: the helper checks the address. Its results are plain numbers to the verifier.
        let read = |address: u64| unsafe { bpf_probe_read_kernel(address as *const u64) };
        let mount = read(self.path()).map(|inner| inner.wrapping_sub(offset!(mount_inner)));
        mount.and_then(|it| read(it.wrapping_add(offset!(mount_namespace))))
            == Ok(MNT_NS_INTERNAL as u64)
    }

    /// The kernel's `d_unlinked`.
    #[inline(always)]
    pub fn is_unlinked(self) -> bool {
        let dentry: u64 = field(self.path(), 8);
        field::<u64>(dentry, offset!(dentry_hashed)) == 0
            && field::<u64>(dentry, offset!(dentry_parent)) != dentry
    }
}

/// The name that a `struct linux_binprm` was called by.
#[inline(always)]
pub fn called_name(binprm: u64) -> *const u8 {
    field(binprm, offset!(binprm_filename))
}

#[inline(always)]
pub fn is_stream(socket: u64) -> bool {
    const SOCK_STREAM: u16 = 1;
    field::<u16>(socket, offset!(socket_type)) == SOCK_STREAM
}

#[inline(always)]
pub fn sock(socket: u64) -> u64 {
    field(socket, offset!(socket_sock))
}

#[inline(always)]
pub fn network_of(sock: u64) -> Option<u64> {
    (sock != 0).then(|| field(sock, offset!(sock_net)))
}

/// The start of a `sockaddr`: enough for IPv4 and IPv6.
pub struct Address([u8; 24]);

impl Address {
    #[inline(always)]
    pub fn read(pointer: u64) -> Address {
        // SAFETY: the helper checks the address, and the kernel's copy is a whole `sockaddr_storage`.
        Address(unsafe { bpf_probe_read_kernel(pointer as *const _) }.unwrap_or([0; 24]))
    }

    #[inline(always)]
    pub fn bytes(&self) -> &[u8; 24] {
        &self.0
    }

    /// Whether this is an IP address other than loopback or unspecified.
    #[inline(always)]
    pub fn leaves_loopback(&self) -> bool {
        const AF_INET: u16 = 2;
        const AF_INET6: u16 = 10;
        let b = &self.0;
        let word = |at: usize| u32::from_be_bytes([b[at], b[at + 1], b[at + 2], b[at + 3]]);
        let remote = |v4: u32| v4 != 0 && v4 >> 24 != 127;
        match u16::from_ne_bytes([b[0], b[1]]) {
            AF_INET => remote(word(4)),
            AF_INET6 if word(8) | word(12) != 0 => true,
            AF_INET6 if word(16) == 0xffff => remote(word(20)),
            AF_INET6 => word(16) != 0 || word(20) > 1,
            _ => false,
        }
    }
}
