package cli

func (a *app) serveCommand() *command {
	return &command{name: "serve", summary: "Run the relay."}
}
