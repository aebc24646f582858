//! A build on trial shows that its own keeper can run a command. The real keeper is still the old build's,
//! and a host whose next keeper did not work could never be updated again.

use std::path::Path;

use anyhow::ensure;
use drover_model::jobs::SHELL;
use drover_schema::methods::{Attach, InvokeSync};
use drover_schema::{Attachment, Instruct};

use crate::{Options, keeper};

/// Beside the builds, and deleted with the spare ones.
const FOLDER: &str = "builds/rehearsal";
const EXIT_CODE: i32 = 7;

pub async fn run(options: &Options) -> anyhow::Result<()> {
    let folder = Path::new(FOLDER).join(std::process::id().to_string());
    std::fs::create_dir_all(&folder)?;
    let (keeper, _calls) = keeper::connect(options, &folder).await?;
    keeper
        .call::<Attach>(&Attachment {
            max_running: 1,
            allowed_modules: "none".into(),
            ..Attachment::default()
        })
        .await?;
    let instruct = Instruct {
        instruct: Some(SHELL.into()),
        id: Some(uuid::Uuid::new_v4().to_string()),
        param: Some([("command".into(), format!("exit {EXIT_CODE}"))].into()),
        timeout_ms: Some(30_000),
        ..Instruct::default()
    };
    let result = keeper.call::<InvokeSync>(&instruct).await?;
    ensure!(
        result.exit_code == Some(EXIT_CODE),
        "{}",
        result.error.unwrap_or("a command gave the wrong exit code".into())
    );
    Ok(())
}
