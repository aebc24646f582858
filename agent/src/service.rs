//! The agent as a Windows service.

use std::ffi::OsString;
use std::os::windows::io::IntoRawHandle;
use std::path::Path;
use std::process::ExitCode;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::Context;
use drover_update::Builds;
use windows_service::service::{
    ServiceAccess, ServiceAction, ServiceActionType, ServiceControl, ServiceControlAccept,
    ServiceErrorControl, ServiceExitCode, ServiceFailureActions, ServiceFailureResetPeriod, ServiceInfo,
    ServiceStartType, ServiceState, ServiceStatus, ServiceType,
};
use windows_service::service_control_handler::{self, ServiceControlHandlerResult};
use windows_service::service_manager::{ServiceManager, ServiceManagerAccess};
use windows_sys::Win32::System::Console::{STD_ERROR_HANDLE, SetStdHandle};

const NAME: &str = "drover-agent";
const LOG: &str = "agent.log";
/// At a start, a longer log becomes `agent.log.old`.
const MAX_LOG_BYTES: u64 = 10 << 20;
const RESTART_PAUSE: Duration = Duration::from_secs(5);

static BUILDS: OnceLock<Builds> = OnceLock::new();

/// Registers this program to start with Windows, as SYSTEM, and starts it. Of its options only these two are kept.
pub fn install(folder: &Path, config: Option<&Path>) -> anyhow::Result<()> {
    let config = config.into_iter().flat_map(|file| ["--config".into(), file.into()]);
    let info = ServiceInfo {
        name: NAME.into(),
        display_name: "Drover agent".into(),
        service_type: ServiceType::OWN_PROCESS,
        start_type: ServiceStartType::AutoStart,
        error_control: ServiceErrorControl::Normal,
        executable_path: std::env::current_exe()?,
        launch_arguments: ["--service".into(), "--data".into(), folder.into()]
            .into_iter()
            .chain(config)
            .collect(),
        dependencies: Vec::new(),
        account_name: None,
        account_password: None,
    };
    let manager = ServiceManager::local_computer(
        None::<&str>,
        ServiceManagerAccess::CONNECT | ServiceManagerAccess::CREATE_SERVICE,
    )?;
    let access = ServiceAccess::CHANGE_CONFIG | ServiceAccess::START;
    let service = match manager.open_service(NAME, access) {
        Ok(service) => service.change_config(&info).map(|()| service),
        Err(_) => manager.create_service(&info, access),
    }?;
    // Without these, Windows leaves a service that has failed stopped. The last action repeats.
    service.update_failure_actions(ServiceFailureActions {
        reset_period: ServiceFailureResetPeriod::Never,
        reboot_msg: None,
        command: None,
        actions: Some(vec![ServiceAction { action_type: ServiceActionType::Restart, delay: RESTART_PAUSE }]),
    })?;
    service.start::<&str>(&[]).context("the service is registered, but did not start")?;
    tracing::info!("the service {NAME} runs, and logs to {}", folder.join(LOG).display());
    Ok(())
}

/// A service has no standard error, so it and its children get a file.
fn log_to_file(folder: &Path) -> std::io::Result<()> {
    let path = folder.join(LOG);
    if path.metadata().is_ok_and(|log| log.len() > MAX_LOG_BYTES) {
        let _ = std::fs::rename(&path, path.with_extension("log.old"));
    }
    let log = std::fs::File::options().create(true).append(true).open(path)?;
    // SAFETY: the handle stays open until the process ends.
    #[allow(unsafe_code)]
    drover_startup::os::checked(unsafe { SetStdHandle(STD_ERROR_HANDLE, log.into_raw_handle()) })
}

windows_service::define_windows_service!(entry, attend);

pub fn run(folder: &Path, builds: Builds) -> anyhow::Result<()> {
    log_to_file(folder)?;
    BUILDS.get_or_init(|| builds);
    windows_service::service_dispatcher::start(NAME, entry)
        .context("--service is for Windows to give; use --install-service")
}

fn attend(_: Vec<OsString>) {
    let serve = || {
        let status = service_control_handler::register(NAME, |control| match control {
            ServiceControl::Stop | ServiceControl::Shutdown => {
                drover_update::dismiss();
                ServiceControlHandlerResult::NoError
            }
            ServiceControl::Interrogate => ServiceControlHandlerResult::NoError,
            _ => ServiceControlHandlerResult::NotImplemented,
        })?;
        let report = |current_state, controls_accepted| {
            status.set_service_status(ServiceStatus {
                service_type: ServiceType::OWN_PROCESS,
                current_state,
                controls_accepted,
                exit_code: ServiceExitCode::NO_ERROR,
                checkpoint: 0,
                wait_hint: Duration::ZERO,
                process_id: None,
            })
        };
        report(ServiceState::Running, ServiceControlAccept::STOP | ServiceControlAccept::SHUTDOWN)?;
        if drover_update::launch(BUILDS.get().expect("set by `run`"), crate::VERSION, true)
            != Some(ExitCode::SUCCESS)
        {
            // To Windows, only an exit with no report is a failure that calls for a restart.
            std::process::exit(1);
        }
        report(ServiceState::Stopped, ServiceControlAccept::empty())
    };
    if let Err(error) = serve() {
        tracing::error!("the service has failed: {error}");
    }
}
