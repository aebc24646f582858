//! Reaching the scheduler, directly or through an HTTP CONNECT proxy.

use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use drover_link::tls::{self, Credentials, Fingerprint};
use drover_link::{Calls, Link, Options};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use percent_encoding::percent_decode_str;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::identity::Identity;

const DIAL_TIME: Duration = Duration::from_secs(15);
/// That each address has over the next.
const HEAD_START: Duration = Duration::from_secs(1);
const MAX_PROXY_REPLY_BYTES: usize = 16 << 10;

#[derive(Clone)]
pub struct Proxy {
    address: String,
    authorization: String,
}

impl FromStr for Proxy {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "a proxy is written http://[USER:PASSWORD@]HOST:PORT";
        let url = url::Url::parse(text).ok().filter(|url| url.scheme() == "http").ok_or(FORM)?;
        let address = format!("{}:{}", url.host_str().ok_or(FORM)?, url.port_or_known_default().ok_or(FORM)?);
        let pair: Vec<u8> =
            percent_decode_str(&format!("{}:{}", url.username(), url.password().unwrap_or_default()))
                .collect();
        let header = || format!("Proxy-Authorization: Basic {}\r\n", BASE64_STANDARD.encode(pair));
        Ok(Self { address, authorization: if url.username().is_empty() { String::new() } else { header() } })
    }
}

/// Tries each address in turn, without waiting out one that hangs.
pub async fn first_to_answer(
    addresses: Vec<String>,
    proxy: Option<&Proxy>,
    ca: Fingerprint,
    identity: &Identity,
) -> anyhow::Result<(String, Link, Calls)> {
    let (mut untried, mut dialling, mut failures) =
        (addresses.into_iter(), FuturesUnordered::new(), Vec::new());
    loop {
        dialling.extend(untried.next().map(|address| async move {
            dial(&address, proxy, ca, identity.credentials())
                .await
                .map(|(link, calls)| (address, link, calls))
        }));
        match tokio::time::timeout(HEAD_START, dialling.next()).await {
            Ok(Some(Ok(connected))) => return Ok(connected),
            Ok(Some(Err(error))) => failures.push(format!("{error:#}")),
            Ok(None) => bail!(failures.join("; ")),
            Err(_) => {}
        }
    }
}

pub async fn dial(
    address: &str,
    proxy: Option<&Proxy>,
    ca: Fingerprint,
    credentials: Option<Credentials>,
) -> anyhow::Result<(Link, Calls)> {
    let connecting = async {
        let stream = match proxy {
            Some(proxy) => tunnel(proxy, address)
                .await
                .with_context(|| format!("through the proxy {}", proxy.address))?,
            None => TcpStream::connect(address).await?,
        };
        stream.set_nodelay(true)?;
        anyhow::Ok(tls::connect(stream, ca, credentials).await?)
    };
    let stream = tokio::time::timeout(DIAL_TIME, connecting).await.unwrap_or_else(|_| bail!("no answer"));
    Ok(Link::start(
        stream.with_context(|| format!("cannot reach the scheduler at {address}"))?,
        Options::AGENT,
    ))
}

async fn tunnel(proxy: &Proxy, address: &str) -> anyhow::Result<TcpStream> {
    let mut stream = TcpStream::connect(&proxy.address).await?;
    let request = format!("CONNECT {address} HTTP/1.1\r\nHost: {address}\r\n{}\r\n", proxy.authorization);
    stream.write_all(request.as_bytes()).await?;
    // In TLS the client speaks first, so nothing follows the proxy's reply.
    let mut reply = Vec::new();
    while reply.len() < MAX_PROXY_REPLY_BYTES {
        ensure!(stream.read_buf(&mut reply).await? > 0, "it closed the connection");
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut response = httparse::Response::new(&mut headers);
        if response.parse(&reply)?.is_complete() {
            let (code, reason) = (response.code.unwrap_or_default(), response.reason.unwrap_or_default());
            ensure!((200..300).contains(&code), "it answered {code} {reason}");
            return Ok(stream);
        }
    }
    bail!("its reply is too long")
}
