//! UNBUILT

pub fn routes() -> super::Routes {
    super::Routes::new()
}
