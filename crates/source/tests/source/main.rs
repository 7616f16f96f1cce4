//! The source from outside: files, a scripted server and the real API server.

#[cfg(target_os = "linux")]
mod api_server;
mod connections;
mod follower;
mod kubeconfigs;
mod manifests;
mod mutations;
mod protobuf;
mod recovery;
#[cfg(target_os = "linux")]
mod restores;
mod scripted;
mod watches;
