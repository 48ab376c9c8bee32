//! The Container Runtime Interface, in whichever version a socket serves.

use npu_kubelet::runtime::v1::runtime_service_client::RuntimeServiceClient as V1Client;
use npu_kubelet::runtime::v1::{Container, Filter, ListRequest, State, StateValue, StatusRequest};
use npu_kubelet::runtime::v1alpha2::runtime_service_client::RuntimeServiceClient as AlphaClient;
use tonic::transport::Channel;
use tonic::{Code, Status};

use super::connection::{Connection, MAX_REPLY_BYTES, RuntimeError, reply};

pub struct Cri {
    pub connection: Connection,
    client: Client,
}

enum Client {
    V1(V1Client<Channel>),
    V1Alpha2(AlphaClient<Channel>),
}

impl Cri {
    /// The first socket that has running containers, and those containers. A runtime that kubelet
    /// does not use has none, so it is taken only if no other has any.
    pub async fn find(connections: &[Connection]) -> Result<(Self, Vec<Container>), RuntimeError> {
        let mut without_containers = None;
        let mut first_error = None;
        for connection in connections {
            match Self::open(connection).await {
                Ok((cri, containers)) if !containers.is_empty() => return Ok((cri, containers)),
                Ok(found) => without_containers = without_containers.or(Some(found)),
                Err(status) => first_error = first_error.or(Some(connection.error(&status))),
            }
        }
        without_containers.ok_or(first_error.unwrap_or(RuntimeError::NoSocket))
    }

    async fn open(connection: &Connection) -> Result<(Self, Vec<Container>), Status> {
        let channel = || connection.channel.clone();
        let client = V1Client::new(channel()).max_decoding_message_size(MAX_REPLY_BYTES);
        let mut cri = Self { connection: connection.clone(), client: Client::V1(client) };
        let mut listed = cri.running_containers().await;
        if listed.as_ref().is_err_and(|status| status.code() == Code::Unimplemented) {
            let client = AlphaClient::new(channel()).max_decoding_message_size(MAX_REPLY_BYTES);
            cri.client = Client::V1Alpha2(client);
            listed = cri.running_containers().await;
        }
        Ok((cri, listed?))
    }

    pub async fn running_containers(&mut self) -> Result<Vec<Container>, Status> {
        let state = Some(StateValue { state: State::Running.into() });
        let request = ListRequest { filter: Some(Filter { state }) };
        let listed = match &mut self.client {
            Client::V1(client) => reply(client.list_containers(request)).await?,
            Client::V1Alpha2(client) => reply(client.list_containers(request)).await?,
        };
        Ok(listed.containers)
    }

    /// The JSON that a runtime adds to a verbose status. CRI leaves its contents to the runtime.
    pub async fn verbose_info(&mut self, id: &str) -> Result<Option<String>, Status> {
        let request = StatusRequest { container_id: id.to_owned(), verbose: true };
        let mut status = match &mut self.client {
            Client::V1(client) => reply(client.container_status(request)).await?,
            Client::V1Alpha2(client) => reply(client.container_status(request)).await?,
        };
        Ok(status.info.remove("info"))
    }
}
