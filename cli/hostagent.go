package cli

func (a *app) hostagentCommand() *command {
	return &command{name: "hostagent", summary: "Offer this machine's devices to a relay.", subcommands: a.serviceCommands()}
}
