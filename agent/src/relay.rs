//! What the agent does with a call: most pass between the scheduler and the keeper.

use std::cell::Cell;

use drover_link::{Call, Link};
use drover_schema::methods::{
    AssignCrons, Configure, DataTransport, InvokeAsync, InvokeSync, Method, Probe, ReadCrontabs, ReadFile,
    ReadOutput, ReportProgress, WriteFile,
};
use drover_schema::{Ending, Reinstruct};

use crate::{Options, crontabs};

/// `config_version` is that of the settings that last came.
pub fn from_scheduler(mut call: Call, keeper: &Link, options: &Options, config_version: &Cell<i64>) {
    match call.method() {
        AssignCrons::NAME | InvokeAsync::NAME | ReadOutput::NAME => keeper.relay(call),
        Configure::NAME => {
            if let Ok(configuration) = call.argument::<Configure>() {
                drover_startup::set_log_level(configuration.log_level.as_deref());
                config_version.set(configuration.version);
                forward::<Configure>(call, &configuration, keeper);
            }
        }
        ReadCrontabs::NAME => {
            let root = options.crontab_root.clone();
            tokio::task::spawn_blocking(move || call.reply::<ReadCrontabs>(&crontabs::read(&root)));
        }
        Probe::NAME => call.reply::<Probe>(&String::new()),
        InvokeSync::NAME => match call.argument::<InvokeSync>() {
            // It changes nothing, so it needs neither the keeper nor the journal.
            Ok(ping) if ping.instruct.as_deref() == Some("ping") => {
                let pong = Reinstruct {
                    memo: Some("pong".into()),
                    exit_code: Some(0),
                    ..Reinstruct::answering(&ping, Ending::EXITED)
                };
                call.reply::<InvokeSync>(&pong);
            }
            Ok(instruct) => forward::<InvokeSync>(call, &instruct, keeper),
            Err(_) => {}
        },
        _ => call.refuse_unknown(),
    }
}

pub fn from_keeper(call: Call, scheduler: &Link) {
    match call.method() {
        DataTransport::NAME | ReadFile::NAME | WriteFile::NAME | ReportProgress::NAME => {
            scheduler.relay(call)
        }
        _ => call.refuse_unknown(),
    }
}

fn forward<M: Method>(call: Call, argument: &M::Argument, onward: &Link) {
    let reply = onward.call::<M>(argument);
    tokio::spawn(async move { call.answer::<M>(reply.await) });
}
