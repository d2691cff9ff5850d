"""There is one module per page. Each has `layout(connection, params)`, where `params` is the URL's query."""
