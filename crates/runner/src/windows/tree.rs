//! Everything that a command started, held in a job object.

use std::io;
use std::os::windows::io::{AsRawHandle, FromRawHandle, OwnedHandle};
use std::ptr::{null, null_mut};
use std::time::Duration;

use drover_startup::os::checked;
use tokio::process::{Child, Command};
use tokio::time::{Instant, sleep};
use windows_sys::Win32::Foundation::HANDLE;
use windows_sys::Win32::System::JobObjects::{
    AssignProcessToJobObject, CreateJobObjectW, JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE,
    JOBOBJECT_BASIC_ACCOUNTING_INFORMATION, JOBOBJECT_EXTENDED_LIMIT_INFORMATION,
    JobObjectBasicAccountingInformation, JobObjectExtendedLimitInformation, QueryInformationJobObject,
    SetInformationJobObject, TerminateJobObject,
};
use windows_sys::Win32::System::Threading::{CREATE_NO_WINDOW, CREATE_SUSPENDED};

/// A process that is stuck in a driver must not hold up the result for ever.
const ENDING_TIME: Duration = Duration::from_secs(10);

#[link(name = "ntdll")]
unsafe extern "system" {
    /// `Child` has no handle of its first thread, which `ResumeThread` would need.
    fn NtResumeProcess(process: HANDLE) -> i32;
}

/// Until it is released, its processes end with it, and so with the keeper.
pub struct Tree(OwnedHandle);

impl Tree {
    /// The process is held until it is in the job, so no child of it can start outside.
    pub fn spawn(command: &mut Command, _marker: String) -> io::Result<(Child, Self)> {
        // SAFETY: a handle that is not null is new, and gets one owner.
        let tree = unsafe {
            let job = CreateJobObjectW(null(), null());
            checked((!job.is_null()).into())?;
            Self(OwnedHandle::from_raw_handle(job))
        };
        tree.limit(JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE)?;
        let mut child = command.creation_flags(CREATE_NO_WINDOW | CREATE_SUSPENDED).spawn()?;
        let process = child.raw_handle().expect("nobody has waited for it yet");
        // SAFETY: both handles are open.
        let started = checked(unsafe { AssignProcessToJobObject(tree.0.as_raw_handle(), process) }).and_then(
            |()| match unsafe { NtResumeProcess(process) } {
                0.. => Ok(()),
                status => Err(io::Error::other(format!("cannot resume it ({status:#x})"))),
            },
        );
        started.inspect_err(|_| _ = child.start_kill())?;
        Ok((child, tree))
    }

    fn limit(&self, flags: u32) -> io::Result<()> {
        let mut limits = JOBOBJECT_EXTENDED_LIMIT_INFORMATION::default();
        limits.BasicLimitInformation.LimitFlags = flags;
        // SAFETY: the size is that of the structure.
        checked(unsafe {
            SetInformationJobObject(
                self.0.as_raw_handle(),
                JobObjectExtendedLimitInformation,
                (&raw const limits).cast(),
                size_of_val(&limits) as u32,
            )
        })
    }

    fn living(&self) -> io::Result<u32> {
        let mut counts = JOBOBJECT_BASIC_ACCOUNTING_INFORMATION::default();
        let size = size_of_val(&counts) as u32;
        // SAFETY: the size is that of the structure.
        checked(unsafe {
            QueryInformationJobObject(
                self.0.as_raw_handle(),
                JobObjectBasicAccountingInformation,
                (&raw mut counts).cast(),
                size,
                null_mut(),
            )
        })?;
        Ok(counts.ActiveProcesses)
    }

    /// At once: Windows has no way to ask a process without a window to stop.
    pub async fn end(&self) -> io::Result<()> {
        // SAFETY: the handle is open.
        checked(unsafe { TerminateJobObject(self.0.as_raw_handle(), 1) })?;
        let began = Instant::now();
        while self.living()? > 0 && began.elapsed() < ENDING_TIME {
            sleep(Duration::from_millis(10)).await;
        }
        Ok(())
    }

    /// Lets what a command has left in the background live on.
    pub fn release(self) {
        let _ = self.limit(0);
    }
}

/// Returns at once, since no command outlives its keeper here.
pub async fn outlast(_marker: String, _timeout: Duration, _cancel: impl Future) {}
