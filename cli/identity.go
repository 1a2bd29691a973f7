package cli

func (a *app) identityCommands() []*command { return nil }
