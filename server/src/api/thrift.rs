//! The public Thrift methods, each as a call of the catalogue.

use std::time::Duration;

use drover_link::{Call, Calls, Link};
use drover_model::crons::{CreateCron, CronSpec, ListCrons, RemoveCron};
use drover_model::jobs::{CreateJob, GetJob, JobSpec, JobState};
use drover_model::queues::{CreateDraft, DraftSpec, GetQueue, StopQueue, SubmitDraft};
use drover_model::{Error, Operation, Result};
use drover_schema::{Instruct, Wire};
use drover_store::jobs::Params;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout, timeout_at};

use super::{MAX_BODY_BYTES, auth};
use crate::app::App;
use crate::caller::{Caller, Origin};
use crate::service::{CATALOGUE, sessions};

const LOGIN_TIME: Duration = Duration::from_secs(30);
const IDLE_TIME: Duration = Duration::from_secs(3600);
const WAIT_S: Option<u32> = Some(3600);

/// Answers a client's calls in their order. `call` is its first.
pub async fn serve(
    app: &App,
    origin: Origin,
    link: &Link,
    stranger: &crate::strangers::Stranger,
    mut call: Call,
    mut calls: Calls,
) -> anyhow::Result<()> {
    let (login_by, mut caller) = (Instant::now() + LOGIN_TIME, None);
    loop {
        let outcome = match (call.method(), &caller) {
            ("login", _) => {
                let known = text(&call, 1)
                    .and_then(|token| sessions::authenticate(app, token.trim(), origin.clone()));
                caller = known.clone().ok().inspect(|_| stranger.known());
                known.map(|_| link.allow_frames_of(MAX_BODY_BYTES)).map(|()| Some(None))
            }
            (_, Some(caller)) => {
                Client { app, caller, call: &call }.answer().await.map(|reply| reply.map(Some))
            }
            (_, None) => Err(Error::unauthenticated("call `login` with a token first")),
        };
        match outcome {
            Ok(Some(reply)) => call.reply_text(reply.as_ref()),
            Ok(None) => call.refuse_unknown(),
            Err(error) => {
                caller.is_none().then(|| auth::count_refusal(app, &origin, &error));
                call.fail(&format!("{}: {error}", error.kind));
            }
        }
        call = if caller.is_some() {
            timeout(IDLE_TIME, calls.next()).await
        } else {
            timeout_at(login_by, calls.next()).await
        }??;
        anyhow::ensure!(caller.is_some() || Instant::now() < login_by, "it did not log in");
    }
}

fn argument<T: Wire + Default>(call: &Call, id: i16) -> Result<T> {
    call.field(id).map(Option::unwrap_or_default).map_err(|error| Error::invalid(error.to_string()))
}

fn text(call: &Call, id: i16) -> Result<String> {
    argument(call, id)
}

/// A value that is not text stands for its JSON.
fn params(json: &str) -> Result<Option<Params>> {
    let fields: Option<serde_json::Map<String, Value>> =
        serde_json::from_str(if json.trim().is_empty() { "null" } else { json }).map_err(|error| {
            Error::invalid(format!(
                "`jsonParam` must be a JSON object; it is not, at line {} column {}",
                error.line(),
                error.column()
            ))
        })?;
    let text = |value: Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
    Ok(fields.map(|fields| fields.into_iter().map(|(name, value)| (name, text(value))).collect()))
}

struct Client<'a> {
    app: &'a App,
    caller: &'a Caller,
    call: &'a Call,
}

impl Client<'_> {
    /// The operation is an error if the call could not be read, which is a refusal too.
    async fn invoke<O: Operation>(&self, operation: impl FnOnce() -> Result<O>) -> Result<Value> {
        let arguments = operation().map(|operation| json!(operation));
        let answer = CATALOGUE.endpoint::<O>().call(self.app.clone(), self.caller.clone(), arguments).await?;
        Ok((*answer.into_one()).to_value())
    }

    /// `None` if there is no such method.
    async fn answer(&self) -> Result<Option<String>> {
        let text = |id| text(self.call, id);
        let reply = match self.call.method() {
            "instructionTransit" => self.transit().await?,
            "createQueue" => {
                let draft = || {
                    let needs = text(4)?
                        .split(',')
                        .map(str::trim)
                        .filter(|id| !id.is_empty())
                        .map(Into::into)
                        .collect();
                    Ok(CreateDraft {
                        input: DraftSpec {
                            target: text(1)?,
                            module: text(2)?,
                            params: params(&text(3)?)?,
                            needs: Some(needs),
                        },
                    })
                };
                self.invoke(draft).await?["id"].take()
            }
            "subQueue" => self.invoke(|| Ok(SubmitDraft { id: text(1)?, wait: None })).await?,
            "stopQueue" => self.invoke(|| Ok(StopQueue { id: text(1)?, wait: None })).await?,
            "getQueue" => self.invoke(|| Ok(GetQueue { id: text(1)?, ..GetQueue::default() })).await?,
            "createCron" => {
                let cron = || {
                    let job = JobSpec {
                        target: text(1)?,
                        module: text(3)?,
                        params: params(&text(4)?)?,
                        ..JobSpec::default()
                    };
                    Ok(CreateCron {
                        input: CronSpec {
                            mode: Some(text(2)?.parse()?),
                            rule: text(5)?,
                            job: Some(job),
                            ..CronSpec::default()
                        },
                    })
                };
                self.invoke(cron).await?["id"].take()
            }
            "getCron" => self.crons().await?,
            "deleteCron" => self.invoke(|| Ok(RemoveCron { target: Some(text(1)?), id: text(2)? })).await?,
            _ => return Ok(None),
        };
        Ok(Some(reply.as_str().map_or_else(|| reply.to_string(), Into::into)))
    }

    async fn transit(&self) -> Result<Value> {
        let create = || {
            let Instruct { instruct, id, param, timeout_ms, run_as, .. } = argument(self.call, 2)?;
            let timeout_s =
                timeout_ms.map(|ms| u32::try_from((ms.max(0) as u64).div_ceil(1000)).unwrap_or(u32::MAX));
            let input = JobSpec {
                target: text(self.call, 1)?,
                module: instruct.unwrap_or_default(),
                params: param,
                timeout_s,
                run_as,
                ..JobSpec::default()
            };
            Ok(CreateJob { input, wait: WAIT_S, idempotency_key: id.filter(|id| !id.is_empty()) })
        };
        let mut job = self.invoke(create).await?;
        while !job["state"].as_str().is_some_and(|state| state.parse().is_ok_and(JobState::is_final)) {
            let id = job["id"].as_str().unwrap_or_default().into();
            job = self.invoke(|| Ok(GetJob { id, wait: WAIT_S, brief: None })).await?;
        }
        Ok(job)
    }

    /// Every page as one, since the method has no cursor.
    async fn crons(&self) -> Result<Value> {
        let (mut items, mut cursor) = (Vec::new(), None);
        loop {
            let list = || {
                Ok(ListCrons {
                    target: Some(text(self.call, 1)?),
                    cursor,
                    limit: Some(1000),
                    ..ListCrons::default()
                })
            };
            let mut page = self.invoke(list).await?;
            items.append(page["items"].as_array_mut().expect("a page"));
            cursor = page["next"].as_str().map(Into::into);
            if cursor.is_none() {
                return Ok(json!({"items": items, "next": null}));
            }
        }
    }
}
