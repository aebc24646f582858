//! The REST and GraphQL API, over plain HTTP.

use std::io::{BufRead, BufReader};
use std::time::Duration;

use serde_json::{Value, json};
use ureq::http::{HeaderMap, Request, Response};

#[derive(Clone)]
pub struct Api {
    agent: ureq::Agent,
    pub url: String,
    pub headers: Vec<(String, String)>,
}

pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

impl Reply {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body)
            .unwrap_or_else(|_| panic!("{} is not JSON: {}", self.status, self.text()))
    }

    #[track_caller]
    pub fn ok(&self) -> Value {
        assert!(self.status < 300, "{}: {}", self.status, self.text());
        self.json()
    }

    #[track_caller]
    pub fn refused(&self, status: u16, cause: &str) {
        assert!(
            self.status == status && self.text().contains(cause),
            "wanted {status} with {cause:?}, got {}: {}",
            self.status,
            self.text()
        );
    }
}

impl Api {
    pub fn new(url: &str) -> Self {
        const PATIENCE: Duration = Duration::from_secs(180);
        let config = ureq::Agent::config_builder()
            .http_status_as_error(false)
            .max_redirects(0)
            .proxy(None)
            // Under one limit for the whole call, ureq would start a thread for each, to look up the address.
            .timeout_connect(Some(PATIENCE))
            .timeout_send_body(Some(PATIENCE))
            .timeout_recv_response(Some(PATIENCE))
            .timeout_recv_body(Some(PATIENCE));
        Self { agent: config.build().into(), url: url.into(), headers: Vec::new() }
    }

    /// A client with connections of its own, and one more header.
    pub fn with_header(&self, name: &str, value: &str) -> Self {
        let others = self.headers.iter().filter(|(known, _)| known != name).cloned();
        Self { headers: others.chain([(name.into(), value.into())]).collect(), ..Self::new(&self.url) }
    }

    pub fn with_token(&self, token: &str) -> Self {
        self.with_header("authorization", &format!("Bearer {token}"))
    }

    /// `path` is under /api/v1, unless it starts with `//`.
    fn open(&self, method: &str, path: &str, body: &str) -> Result<Response<ureq::Body>, ureq::Error> {
        let path = path
            .strip_prefix('/')
            .filter(|rest| rest.starts_with('/'))
            .map_or_else(|| format!("/api/v1{path}"), Into::into);
        let request = Request::builder()
            .method(method)
            .uri(format!("{}{path}", self.url))
            .header("content-type", "application/json");
        self.agent.run(
            self.headers
                .iter()
                .fold(request, |request, (name, value)| request.header(name, value))
                .body(body)?,
        )
    }

    pub fn try_send(&self, method: &str, path: &str, body: &str) -> Result<Reply, ureq::Error> {
        let (head, mut body) = self.open(method, path, body)?.into_parts();
        Ok(Reply {
            status: head.status.as_u16(),
            headers: head.headers,
            body: body.with_config().limit(u64::MAX).read_to_vec()?,
        })
    }

    #[track_caller]
    pub fn send(&self, method: &str, path: &str, body: Value) -> Reply {
        self.try_send(method, path, &if body.is_null() { String::new() } else { body.to_string() })
            .expect("the scheduler answers")
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Reply {
        self.send("GET", path, Value::Null)
    }

    #[track_caller]
    pub fn post(&self, path: &str, body: Value) -> Reply {
        self.send("POST", path, body)
    }

    /// The reply to a GET that never ends if it succeeds. Only a refusal has its body read.
    pub fn head_of_stream(&self, path: &str) -> Reply {
        let (head, mut body) = self.open("GET", path, "").expect("the scheduler answers").into_parts();
        let body = if head.status.is_success() { Vec::new() } else { body.read_to_vec().expect("a body") };
        Reply { status: head.status.as_u16(), headers: head.headers, body }
    }

    /// Every item of a list.
    #[track_caller]
    pub fn list(&self, path: &str) -> Vec<Value> {
        let (mut items, mut cursor) = (Vec::new(), String::new());
        loop {
            let page = self
                .get(&format!("{path}{}limit=1000{cursor}", if path.contains('?') { '&' } else { '?' }))
                .ok();
            items.extend(page["items"].as_array().expect("a page").iter().cloned());
            let Some(next) = page["next"].as_str() else { return items };
            cursor = format!("&cursor={next}");
        }
    }

    #[track_caller]
    pub fn graphql(&self, query: &str) -> Value {
        self.post("//graphql", json!({"query": query})).ok()
    }

    /// The first result of a GraphQL request over a WebSocket.
    pub fn first_over_socket(&self, request: Value) -> Value {
        let address = format!("{}/graphql", self.url.replace("http", "ws")).parse().expect("a URL");
        let upgrade =
            tungstenite::ClientRequestBuilder::new(address).with_sub_protocol("graphql-transport-ws");
        let (mut socket, _) = tungstenite::connect(upgrade).expect("the scheduler upgrades");
        let headers: Value = self.headers.iter().cloned().collect();
        let mut exchange = |message: Value| {
            socket.send(message.to_string().into()).expect("the socket is open");
            serde_json::from_str::<Value>(socket.read().ok()?.to_text().ok()?).ok()
        };
        match exchange(json!({"type": "connection_init", "payload": headers})) {
            Some(_) => exchange(json!({"type": "subscribe", "id": "1", "payload": request}))
                .expect("an answer")["payload"]
                .take(),
            None => json!({"code": "unauthenticated"}),
        }
    }

    /// The data of each server-sent event. The stream is open by the time that this returns.
    pub fn events(&self, path: &str) -> impl Iterator<Item = Value> + use<> {
        let lines = BufReader::new(
            self.open("GET", path, "").expect("the scheduler answers").into_body().into_reader(),
        )
        .lines();
        lines.map_while(Result::ok).filter_map(|line| serde_json::from_str(line.strip_prefix("data: ")?).ok())
    }

    /// A `shell` job, with the fields of `options` added.
    pub fn shell(target: &str, command: &str, options: Value) -> Value {
        let mut job = if options.is_null() { json!({}) } else { options };
        (job["target"], job["module"], job["params"]["command"]) =
            (target.into(), "shell".into(), command.into());
        job
    }

    /// Returns the job's id.
    #[track_caller]
    pub fn start(&self, target: &str, command: &str, options: Value) -> String {
        self.post("/jobs", Self::shell(target, command, options)).ok()["id"].as_str().expect("an id").into()
    }

    #[track_caller]
    pub fn wait(&self, id: &str) -> Value {
        let reply = self.get(&format!("/jobs/{id}?wait=120"));
        assert_eq!(reply.status, 200, "the job has not ended: {}", reply.text());
        reply.json()
    }

    /// Runs a command to its end, and returns its first execution.
    #[track_caller]
    pub fn run(&self, target: &str, command: &str, options: Value) -> Value {
        self.wait(&self.start(target, command, options))["executions"]["items"][0].clone()
    }

    #[track_caller]
    pub fn job(&self, id: &str) -> Value {
        self.get(&format!("/jobs/{id}")).ok()
    }

    /// The state on each of the job's hosts, joined by spaces.
    #[track_caller]
    pub fn states(&self, id: &str) -> String {
        let executions = self.list(&format!("/jobs/{id}/executions?brief=true"));
        executions.iter().filter_map(|execution| execution["state"].as_str()).collect::<Vec<_>>().join(" ")
    }
}
