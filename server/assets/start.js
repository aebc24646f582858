// @ts-check
// Starts whichever explorer this page holds. Both use the dashboard's session, or a token that you give them.
const { React, ReactDOM, GraphiQL, graphqlWs, SwaggerUIBundle } = /** @type {any} */ (window);
const csrf = { "X-Drover-CSRF": "1" };
const graphiql = document.getElementById("graphiql");

if (graphiql) {
  const wsClient = graphqlWs.createClient({ url: `${location.origin.replace("http", "ws")}/graphql` });
  const fetcher = GraphiQL.createFetcher({ url: "/graphql", headers: csrf, wsClient, enableIncrementalDelivery: false });
  const defaultQuery = "{\n  hosts(first: 10) {\n    nodes {\n      name\n      online\n    }\n  }\n}\n";
  // Nothing is kept in the browser, since a query may hold a password.
  ReactDOM.createRoot(graphiql).render(React.createElement(GraphiQL, { fetcher, defaultQuery, storage: null }));
} else {
  SwaggerUIBundle({
    dom_id: "#swagger-ui",
    url: "/api/v1/openapi.json",
    validatorUrl: null,
    requestInterceptor: (/** @type {{headers: object}} */ request) => ({ ...request, headers: { ...request.headers, ...csrf } }),
  });
}
