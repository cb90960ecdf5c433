"""The `stoker` command, printing each HTTP route and gRPC method that it really serves."""


def framework_routes(router):
    for route in router.routes:
        if inner := getattr(route, "original_router", None):  # newer FastAPI does not flatten
            assert not route.include_context.prefix
            yield from framework_routes(inner)
        else:
            yield from ((method, route.path) for method in route.methods)


def main():
    import grpc

    from stoker.cli.main import main
    from stoker.entrypoints.server import Server
    from stoker.protocol.worker_protocol import LIVE_PATH
    from stoker.tensor import KServeRoutes

    listen, make_handler = Server.listen, grpc.method_handlers_generic_handler

    def listing_listen(server):
        routes = [*framework_routes(server.app), ("GET", LIVE_PATH)]
        if server.kserve is not None:
            table = KServeRoutes(server.app, server.kserve)._routes
            routes += [(method, pattern.pattern) for method, pattern, _ in table]
        for method, path in routes:
            print("route", method, path, flush=True)
        return listen(server)

    def listing_handler(service, methods):
        for name in methods:
            print(f"method /{service}/{name}", flush=True)
        return make_handler(service, methods)

    Server.listen, grpc.method_handlers_generic_handler = listing_listen, listing_handler
    main()


if __name__ == "__main__":
    main()
