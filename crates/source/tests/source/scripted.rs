//! An HTTPS server on loopback whose answers about Services and Events the test writes.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    thread,
    time::Duration,
};

use kubelane_source::{EXCLUDING_LABELS, Timing, url_escape};
use rcgen::{CertificateParams, KeyPair};
use rustls::{ServerConfig, ServerConnection, StreamOwned, crypto::aws_lc_rs};
use serde_json::json;
use tempfile::TempDir;

use crate::{
    follower::{Follower, NODE, PATIENCE, replace, write_kubeconfig},
    protobuf::{list, service},
};

pub struct Server {
    pub folder: TempDir,
    pub kubeconfig: PathBuf,
    address: SocketAddr,
    requests: mpsc::Receiver<Exchange>,
    away: Arc<AtomicBool>,
}

impl Server {
    /// Nodes and ServiceCIDRs are answered with `optional_status`. Other lists are empty.
    pub fn start(optional_status: u16) -> Self {
        Self::certified(&CertificateParams::new(["127.0.0.1".into()]).unwrap(), optional_status)
    }

    /// Its certificate is self-signed, and is the client's only authority.
    pub fn certified(params: &CertificateParams, optional_status: u16) -> Self {
        let key = KeyPair::generate().unwrap();
        let certificate = params.self_signed(&key).unwrap();
        let key = key.serialize_der().try_into().unwrap();
        let tls = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into());
        let tls = tls.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let tls = Arc::new(tls.with_single_cert(vec![certificate.der().clone()], key).unwrap());
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, folder) = (listener.local_addr().unwrap(), TempDir::new().unwrap());
        replace(folder.path(), "ca.crt", certificate.pem());
        replace(folder.path(), "token", "first\n");
        let user = json!({"tokenFile": "token"});
        let kubeconfig = write_kubeconfig(folder.path(), &format!("https://{address}"), user);

        let ((sender, requests), away) = (mpsc::channel(), Arc::new(AtomicBool::new(false)));
        let is_away = away.clone();
        thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                if !is_away.load(Ordering::SeqCst) {
                    let stream =
                        StreamOwned::new(ServerConnection::new(tls.clone()).unwrap(), socket);
                    let sender = sender.clone();
                    thread::spawn(move || dispatch(stream, optional_status, &sender));
                }
            }
        });
        Self { folder, kubeconfig, address, requests, away }
    }

    pub fn follow(&self, timing: Timing) -> Follower {
        Follower::api(&self.kubeconfig, NODE, timing)
    }

    /// The next request, which must hold these words.
    #[track_caller]
    pub fn request(&self, words: &str) -> Exchange {
        let exchange = self.requests.recv_timeout(PATIENCE).expect("a request");
        assert!(exchange.head.contains(words), "no {words} in {}", exchange.head);
        exchange
    }

    /// A source that has listed the Service `a`, changed at version 3, at version 5; and its watch.
    pub fn watching(timing: Timing) -> (Self, Follower, Exchange) {
        let server = Self::start(200);
        let follower = server.follow(timing);
        server.request(CONSISTENT_LIST).answer(200, &list("5", &[service("a", "3")]));
        let watch = server.request(&watch_from(5)).begin(200);
        follower.expect(&["start", "apply a", "end"]);
        (server, follower, watch)
    }

    /// While away it hangs up at once. It keeps its port, which another test could take.
    pub fn set_away(&self, away: bool) {
        self.away.store(away, Ordering::SeqCst);
    }

    pub fn host(&self) -> String {
        self.address.to_string()
    }
}

/// One request, on a connection of its own. Dropping it cuts the connection.
pub struct Exchange {
    pub head: String,
    pub body: Vec<u8>,
    stream: Stream,
}

impl Exchange {
    pub fn answer(self, status: u16, body: &[u8]) {
        self.begin(status).send(body).end();
    }

    pub fn begin(self, status: u16) -> Self {
        self.begin_with(status, "Connection: close")
    }

    pub fn begin_with(self, status: u16, headers: &str) -> Self {
        let head =
            format!("HTTP/1.1 {status} X\r\nTransfer-Encoding: chunked\r\n{headers}\r\n\r\n");
        self.write(head.as_bytes())
    }

    /// Ends a watch at the time that it asked for.
    pub fn end_on_time(self) {
        let (_, rest) = self.head.split_once("timeoutSeconds=").unwrap();
        thread::sleep(Duration::from_secs(rest.split(' ').next().unwrap().parse().unwrap()));
        self.end();
    }

    /// Ends the answer, and tells whether the client then closes the connection unused.
    pub fn end_and_see_it_closed(self) -> bool {
        self.send(b"").see_it_closed()
    }

    /// Waits for the client to act, and tells whether it closed the connection.
    pub fn see_it_closed(mut self) -> bool {
        self.stream.read(&mut [0]).unwrap_or(0) == 0
    }

    pub fn send(self, chunk: &[u8]) -> Self {
        self.write(&[format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat())
    }

    pub fn trickle(self, bytes: &[u8]) -> Self {
        bytes.chunks(1).fold(self, Self::send)
    }

    pub fn end(self) {
        self.send(b"");
    }

    /// A client that has hung up shows in what the test expects next.
    fn write(mut self, bytes: &[u8]) -> Self {
        let _ = self.stream.write_all(bytes).and_then(|()| self.stream.flush());
        self
    }
}

pub fn list_from(version: u32) -> String {
    format!("&resourceVersion={version}&resourceVersionMatch=NotOlderThan")
}

pub fn watch_from(version: u32) -> String {
    format!("watch=true&allowWatchBookmarks=true&resourceVersion={version}&")
}

/// The consistent read of one Service.
pub fn probe_of(name: &str) -> String {
    let labels = url_escape(&EXCLUDING_LABELS.map(|label| format!("!{label}")).join(","));
    let name = format!("fieldSelector=metadata%2Ename%3D{name}");
    format!("/namespaces/shop/services?labelSelector={labels}&{name}&limit=1 HTTP")
}

/// No parameter follows the label selector.
pub const CONSISTENT_LIST: &str = "headless HTTP/1.1";

type Stream = StreamOwned<ServerConnection, TcpStream>;

fn dispatch(stream: Stream, optional_status: u16, test: &mpsc::Sender<Exchange>) -> io::Result<()> {
    stream.sock.set_nodelay(true)?;
    let (mut reader, mut head) = (BufReader::new(stream), String::new());
    while reader.read_line(&mut head)? > 2 {}
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    reader.read_exact(&mut body)?;
    let exchange = Exchange { head, body, stream: reader.into_inner() };
    let has = |words| exchange.head.contains(words);
    if has("/services?") || has("/events") {
        drop(test.send(exchange));
    } else if optional_status != 200 && !has("/endpointslices?") {
        exchange.answer(optional_status, b"{}");
    } else if has("watch=true") {
        io::copy(&mut exchange.begin(200).stream, &mut io::sink())?;
    } else {
        exchange.answer(200, &list("1", &[]));
    }
    Ok(())
}
