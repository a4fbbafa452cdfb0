//! Runs code that may abort in a copy of this process.

use std::io;

/// Call it while the process has one thread. False if `work` has ended in any other way.
pub fn crashes_in_fork(work: impl FnOnce()) -> io::Result<bool> {
    // SAFETY: with one thread, the copy has no lock that another holds.
    let child = unsafe { libc::fork() };
    if child == 0 {
        // SAFETY: it only switches off core dumps, which any caller could otherwise ask for.
        unsafe { libc::prctl(libc::PR_SET_DUMPABLE, 0) };
        work();
        // SAFETY: `_exit` has no preconditions.
        unsafe { libc::_exit(0) }
    }
    let mut status = 0;
    // SAFETY: `status` is an integer to write to.
    if child < 0 || unsafe { libc::waitpid(child, &mut status, 0) } < 0 {
        return Err(io::Error::last_os_error());
    }
    let crashes = [libc::SIGABRT, libc::SIGSEGV, libc::SIGFPE];
    Ok(libc::WIFSIGNALED(status) && crashes.contains(&libc::WTERMSIG(status)))
}
