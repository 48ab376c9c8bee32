//! Two kinds of list request that kube's typed client cannot make.

use std::fmt::Debug;

use hyper::header::{ACCEPT, DATE, HeaderValue};
use k8s_openapi::jiff::Timestamp;
use k8s_openapi::jiff::fmt::rfc2822;
use kube::api::{ListParams, ObjectList};
use kube::client::Body;
use kube::core::{Request, Status};
use kube::{Api, Client, Error, Resource};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

const TABLE: &str = "application/json;as=Table;v=v1;g=meta.k8s.io,application/json";

/// The objects, and the API server's time to the second. There is no time without a `Date` header.
pub async fn list_with_time<K>(
    kind: &Api<K>,
    selection: &ListParams,
) -> kube::Result<(Vec<K>, Option<Timestamp>)>
where
    K: Resource + Clone + DeserializeOwned + Debug,
{
    let request = Request::new(kind.resource_url()).list(selection).map_err(Error::BuildRequest)?;
    let reply = Client::from(kind.clone()).send(request.map(Body::from)).await?;
    let (head, body) = reply.into_parts();
    let body = body.collect_bytes().await?;
    if !head.status.is_success() {
        let unexplained = || Status::failure(&head.status.to_string(), "");
        let status = serde_json::from_slice(&body).unwrap_or_else(|_| unexplained());
        return Err(Error::Api(Box::new(status.with_code(head.status.as_u16()))));
    }
    let list: ObjectList<K> = serde_json::from_slice(&body).map_err(Error::SerdeError)?;
    let date = head.headers.get(DATE).and_then(|header| rfc2822::parse(header.to_str().ok()?).ok());
    Ok((list.items, date.map(|date| date.timestamp())))
}

/// How many objects there are. It asks for the table that `kubectl get` prints, whose row for a
/// node is some 200 bytes, where the node's metadata alone is several thousand.
pub async fn count<K: Resource + Clone>(
    kind: &Api<K>,
    selection: &ListParams,
) -> kube::Result<usize> {
    #[derive(Deserialize)]
    struct Table {
        /// A server that cannot make a table sends the objects.
        #[serde(alias = "items")]
        rows: Option<Vec<IgnoredAny>>,
    }

    let listing = Request::new(kind.resource_url()).list(selection).map_err(Error::BuildRequest)?;
    let request = hyper::Request::get(format!("{}&includeObject=None", listing.uri()))
        .header(ACCEPT, HeaderValue::from_static(TABLE))
        .body(Vec::new())
        .map_err(Error::HttpError)?;
    let table: Table = Client::from(kind.clone()).request(request).await?;
    Ok(table.rows.map_or(0, |rows| rows.len()))
}
