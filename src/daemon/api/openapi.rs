//! The OpenAPI document.

use axum::Json;
use utoipa::OpenApi;
use utoipa::openapi::{self, Content, Header, Object, Ref, RefOr, ResponseBuilder, Type};
use utoipa_axum::routes;

use super::Routes;
use crate::api::{ErrorBody, Event};

/// What no route's signature names.
#[derive(OpenApi)]
#[openapi(
    info(
        title = "vigil",
        description = "HTTP/1.1 and JSON on the unix socket `vigil.sock`.",
        license(name = "MIT OR Apache-2.0")
    ),
    components(schemas(ErrorBody, Event))
)]
struct Frame;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(openapi_document))
}

/// Read this document.
#[utoipa::path(get, path = "/v1/openapi.json", tag = "daemon", responses((status = 200, description = "The OpenAPI document", body = Object)))]
async fn openapi_document() -> Json<openapi::OpenApi> {
    let mut document = Frame::openapi().merge_from(super::routes().into_openapi());
    let failure = ResponseBuilder::new()
        .description("A failure, with a stable code")
        .content("application/json", Content::new(Some(Ref::from_schema_name("ErrorBody"))))
        .build();
    let mut seq = Header::new(Object::with_type(Type::Integer));
    seq.description = Some("The last event that the answer reflects.".into());
    let items = document.paths.paths.values_mut();
    for operation in items.flat_map(|item| [&mut item.get, &mut item.post, &mut item.delete]).flatten() {
        for response in operation.responses.responses.values_mut() {
            if let RefOr::T(response) = response {
                response.headers.insert("Vigil-Seq".into(), seq.clone().into());
            }
        }
        operation.responses.responses.insert("default".into(), failure.clone().into());
    }
    Json(document)
}
