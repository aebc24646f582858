//! Calls to the REST API.

use std::io::{BufRead, BufReader, ErrorKind as IoKind, Read};
use std::path::Path;
use std::time::{Duration, Instant};

use drover_model::files::{File, UploadFile};
use drover_model::{Error, ErrorKind, HttpRequest, Operation, Page, Problem, Result, http_request};
use serde::Serialize;
use ureq::http::Request;
use ureq::tls::{Certificate, PemItem, RootCerts, TlsConfig};
use ureq::{AsSendBody, BodyReader, SendBody};

use crate::login::Saved;
use crate::{Outcome, print};

const DEFAULT_URL: &str = "http://127.0.0.1:8420";
/// How long a scheduler may be away before a command that waits on it gives up.
const PATIENCE: Duration = Duration::from_secs(300);

/// How a connection fails after it was made.
const BREAKS: [IoKind; 5] = [
    IoKind::ConnectionReset,
    IoKind::ConnectionAborted,
    IoKind::BrokenPipe,
    IoKind::UnexpectedEof,
    IoKind::TimedOut,
];

pub struct Client {
    agent: ureq::Agent,
    pub url: String,
    token: Option<String>,
    pub is_json: bool,
    pub reason: Option<String>,
}

pub fn variable(name: &str) -> Option<String> {
    std::env::var(name)
        .ok()
        .map(|value| value.trim_start_matches('\u{feff}').trim().to_owned())
        .filter(|value| !value.is_empty())
}

pub fn read_pem(path: &Path) -> Result<Vec<u8>> {
    drover_startup::files::read_pem(path)
        .map(String::into_bytes)
        .map_err(|error| Error::invalid(format!("{error:#}")))
}

pub fn read_file(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).map_err(|error| Error::invalid(format!("cannot read {}: {error}", path.display())))
}

/// The scheduler's address: the one given, `DROVER_URL`, the remembered one, or the default.
pub fn choose_url(given: Option<String>, saved: Option<&Saved>) -> String {
    let url = given.or_else(|| variable("DROVER_URL")).or(saved.map(|saved| saved.url.clone()));
    url.as_deref().unwrap_or(DEFAULT_URL).trim_end_matches('/').to_owned()
}

enum Failure {
    NotSent(Error),
    /// The scheduler may have acted on it.
    Broken(Error),
    Answered(Error),
}

impl Client {
    pub fn configured(is_json: bool, reason: Option<String>) -> Result<Self> {
        let saved = Saved::load()?;
        let url = choose_url(None, saved.as_ref());
        // What was saved for one scheduler is never sent to another.
        let (token, ca) = saved.filter(|saved| saved.url == url).map(|saved| (saved.token, saved.ca)).unzip();
        let token = variable("DROVER_TOKEN")
            .or(token)
            .ok_or_else(|| Error::unauthenticated("set DROVER_TOKEN, or run `drover login`"))?;
        let ca = variable("DROVER_CA").map(Into::into).or(ca.flatten());
        Ok(Self { reason, ..Self::new(url, Some(token), ca.as_deref(), is_json)? })
    }

    pub fn new(url: String, token: Option<String>, ca: Option<&Path>, is_json: bool) -> Result<Self> {
        if !url.starts_with("http://") && !url.starts_with("https://") {
            return Err(Error::invalid(format!(
                "the scheduler's address must start with https:// or http://, and {url:?} does not"
            )));
        }
        let roots = match ca {
            Some(path) => {
                let pem = read_pem(path)?;
                let certificate = |item| {
                    if let Ok(PemItem::Certificate(certificate)) = item { Some(certificate) } else { None }
                };
                RootCerts::from(
                    ureq::tls::parse_pem(&pem).filter_map(certificate).collect::<Vec<Certificate>>(),
                )
            }
            None => RootCerts::PlatformVerifier,
        };
        let config = ureq::Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(roots).build())
            .timeout_connect(Some(Duration::from_secs(10)))
            .http_status_as_error(false)
            .max_redirects(0)
            .user_agent(concat!("drover-cli/", env!("CARGO_PKG_VERSION")));
        Ok(Self { agent: config.build().into(), url, token, is_json, reason: None })
    }

    fn open<O: Operation>(&self, operation: &O) -> Result<BodyReader<'static>, Failure> {
        let mut request = http_request(operation, self.reason.as_deref());
        let body = request.body.take().unwrap_or_default();
        self.send(request, "application/json", body)
    }

    fn send(
        &self,
        request: HttpRequest,
        content_type: &str,
        body: impl AsSendBody,
    ) -> Result<BodyReader<'static>, Failure> {
        let HttpRequest { method, path_and_query, idempotency_key, .. } = request;
        let headers = [
            ("authorization", self.token.as_ref().map(|token| format!("Bearer {token}"))),
            ("idempotency-key", idempotency_key),
        ];
        let request = Request::builder()
            .method(method.as_str())
            .uri(format!("{}{path_and_query}", self.url))
            .header("content-type", content_type);
        let request = headers
            .into_iter()
            .filter_map(|(name, value)| Some((name, value?)))
            .fold(request, |request, (name, value)| request.header(name, value));
        let request = request
            .body(body)
            .map_err(|error| Failure::NotSent(Error::invalid(format!("cannot make the request: {error}"))))?;
        let response = self.agent.run(request).map_err(|error| {
            let failed = Error::unavailable(format!("cannot reach the scheduler at {}: {error}", self.url));
            match error {
                ureq::Error::Io(cause) if cause.to_string().contains("certificate") => Failure::NotSent(
                    Error::unavailable(format!("{failed}; set DROVER_CA to the certificate that signed its own, which is its ca.pem unless it has --tls-cert")),
                ),
                ureq::Error::Io(cause) if BREAKS.contains(&cause.kind()) => Failure::Broken(failed),
                _ => Failure::NotSent(failed),
            }
        })?;
        let (status, mut body) = (response.status(), response.into_body());
        if status.is_success() {
            return Ok(body.into_reader());
        }
        let error = Error::from_response(status.as_u16(), &body.read_to_vec().unwrap_or_default());
        // A proxy's word that the scheduler went away, perhaps after it had acted, or a stalled one's own.
        Err(if matches!(status.as_u16(), 408 | 502 | 504) {
            Failure::Broken(error)
        } else {
            Failure::Answered(error)
        })
    }

    fn read<O: Operation>(&self, operation: &O) -> Result<Vec<u8>, Failure> {
        let mut body = Vec::new();
        self.open(operation)?.read_to_end(&mut body).map_err(|error| Failure::Broken(broken(error)))?;
        Ok(body)
    }

    /// For a route that gives raw bytes.
    pub fn bytes<O: Operation>(&self, operation: &O) -> Result<Vec<u8>> {
        self.read(operation).map_err(Failure::into_error)
    }

    fn attempt<O: Operation>(&self, operation: &O) -> Result<O::Output, Failure> {
        serde_json::from_slice(&self.read(operation)?).map_err(|error| {
            Failure::Answered(Error::internal(format!(
                "{} does not answer as a scheduler does: {error}",
                self.url
            )))
        })
    }

    pub fn call<O: Operation>(&self, operation: &O) -> Result<O::Output> {
        self.attempt(operation).map_err(Failure::into_error)
    }

    /// For a call that is safe to repeat. `is_under_way`: the work exists, so any outage is to be sat out.
    /// Otherwise only a request that broke off is repeated.
    pub fn call_patiently<O: Operation>(&self, operation: &O, mut is_under_way: bool) -> Result<O::Output> {
        let mut outage = Outage::default();
        loop {
            let failure = match self.attempt(operation) {
                Ok(output) => return Ok(output),
                Err(failure) => failure,
            };
            is_under_way |= matches!(failure, Failure::Broken(_));
            if !is_under_way {
                return Err(failure.into_error());
            }
            outage.sit_out(failure.into_error())?;
        }
    }

    /// Every page of a list, as one.
    pub fn all<T, O: Operation<Output = Page<T>>>(
        &self,
        page: impl Fn(Option<String>, Option<u32>) -> O,
    ) -> Result<Page<T>> {
        let mut all = self.call(&page(None, Some(1000)))?;
        while let Some(cursor) = all.next.take() {
            let Page { items, next } = self.call(&page(Some(cursor), Some(1000)))?;
            all.items.extend(items);
            all.next = next;
        }
        Ok(all)
    }

    /// Copies a download to standard output.
    pub fn download<O: Operation>(&self, operation: &O) -> Result<()> {
        self.receive(operation, |bytes| {
            print::bytes(bytes);
            Ok(())
        })
    }

    /// Passes a download to `take`, piece by piece.
    pub fn receive<O: Operation>(
        &self,
        operation: &O,
        mut take: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let (mut body, mut buffer) = (self.open(operation).map_err(Failure::into_error)?, vec![0; 1 << 18]);
        loop {
            match body.read(&mut buffer).map_err(broken)? {
                0 => return Ok(()),
                count => take(&buffer[..count])?,
            }
        }
    }

    pub fn upload(&self, content: &mut dyn Read) -> Result<File> {
        let request = http_request(&UploadFile { input: None }, self.reason.as_deref());
        let answer = self
            .send(request, "application/octet-stream", SendBody::from_reader(content))
            .map_err(Failure::into_error)?;
        serde_json::from_reader(answer).map_err(broken)
    }

    /// Passes each server-sent event to `take`, until that returns false.
    pub fn listen<O: Operation>(&self, operation: &O, mut take: impl FnMut(O::Output) -> bool) -> Result<()> {
        let mut is_problem = false;
        for line in BufReader::new(self.open(operation).map_err(Failure::into_error)?).lines() {
            let line = line.map_err(broken)?;
            is_problem |= line == "event: problem";
            let Some(data) = line.strip_prefix("data: ") else { continue };
            if is_problem {
                return Err(serde_json::from_str(data).map_or_else(broken, |problem: Problem| Error {
                    kind: problem.code,
                    message: problem.detail,
                }));
            }
            if !take(serde_json::from_str(data).map_err(broken)?) {
                return Ok(());
            }
        }
        Err(broken("the stream ended"))
    }

    /// Prints the output as JSON, or as `describe` puts it.
    pub fn show<T: Serialize>(&self, output: &T, describe: impl FnOnce(&T) -> String) -> Outcome {
        if self.is_json {
            print::json(output)
        } else {
            print::line(&describe(output))
        }
        Ok(true)
    }

    pub fn call_and_show<O: Operation>(
        &self,
        operation: O,
        describe: impl FnOnce(&O::Output) -> String,
    ) -> Outcome {
        self.show(&self.call(&operation)?, describe)
    }

    pub fn show_table<T: Serialize, const N: usize>(
        &self,
        page: &Page<T>,
        header: [&str; N],
        row: impl Fn(&T) -> [String; N],
    ) -> Outcome {
        if page.next.is_some() && !self.is_json {
            print::note("There are more; raise --limit to see them.");
        }
        self.show(page, |page| print::table(header, page.items.iter().map(row)))
    }
}

fn broken(cause: impl std::fmt::Display) -> Error {
    Error::unavailable(format!("the scheduler's answer broke off: {cause}"))
}

impl Failure {
    fn into_error(self) -> Error {
        let (Self::NotSent(error) | Self::Broken(error) | Self::Answered(error)) = self;
        error
    }
}

/// A spell in which the scheduler does not answer.
#[derive(Default)]
pub struct Outage(Option<Instant>);

impl Outage {
    /// Pauses before another try, or gives the error back if trying again is of no use.
    pub fn sit_out(&mut self, error: Error) -> Result<()> {
        if error.kind != ErrorKind::Unavailable {
            return Err(error);
        }
        let since = self.0.get_or_insert_with(|| {
            print::note(&format!("{error}; trying again"));
            Instant::now()
        });
        if since.elapsed() > PATIENCE {
            return Err(Error::unavailable(format!(
                "{error}. The job may be running; `drover job list` will show it"
            )));
        }
        std::thread::sleep(Duration::from_millis(250));
        Ok(())
    }
}
